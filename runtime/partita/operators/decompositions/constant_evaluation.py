"""Immediate evaluation of the constant part of a decomposition, without a size limit.

Constant folding does not grow a large constant, and retains every intermediate until the model has loaded. Unpacking a
weight must grow it, and should retain only the result.
"""

from collections.abc import Sequence

import numpy as np

from partita.ir.graph import Node, Value
from partita.ir.value_info import ValueInfo, make_read_only
from partita.operators.decompositions.builder import DECOMPOSITIONS, Builder
from partita.provider_registry import get_reference_type


def _create_evaluator(caller: Node) -> Builder:
    """Create a builder that runs each node on the reference provider instead of adding it to a graph."""
    reference = get_reference_type()()

    def evaluate_node(node: Node) -> list[Value]:
        arrays = [value.constant if value else None for value in node.inputs]
        results = zip(node.outputs, reference.evaluate_node(node, arrays), strict=True)
        return [Value(value.name, ValueInfo.from_array(make_read_only(array))) for value, array in results]

    return Builder(caller, evaluate_node)


def select_builder(g: Builder, *operands: Value | None) -> Builder:
    """Return a builder for nodes that read only `operands`: an evaluator if all are constant, and otherwise `g`."""
    is_constant = all(value is None or value.constant is not None for value in operands)
    return _create_evaluator(g.caller) if is_constant else g


def evaluate_decomposition(node: Node, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """Compute the outputs of `node` by running its decomposition on the reference kernels."""
    entry = DECOMPOSITIONS.find_entry(node)
    assert entry is not None
    pairs = zip(node.inputs, arrays, strict=True)
    inputs = [value and Value(value.name, ValueInfo.from_array(np.asarray(array))) for value, array in pairs]
    results = entry.function(_create_evaluator(node), *inputs, **entry.get_keywords(node))
    return [value.constant for value in (results if isinstance(results, tuple) else [results])]
