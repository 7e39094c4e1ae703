"""Inference of one node's outputs: dtypes, shapes, constant folding and symbolic values.

The simplifier calls this with unknown sizes. The compiler calls it again with sizes that have a `ShapeEnvironment`,
which makes every shape exact.
"""

from collections.abc import Sequence

import numpy as np

from partita.errors import NodeFailed
from partita.ir.dims import Shape, Undecided, limit_expression_size, multiply_dims
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo, make_read_only
from partita.operators.inference import SHAPE_RULES, shape_arithmetic
from partita.operators.inference.element_types import infer_output_types
from partita.provider import ReferenceProvider
from partita.utils.signals import reraise_signal_exception, suppress_errors

# Exceptions that mark a node as invalid. The reference provider reports the error if the node runs.
INVALID_NODE_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, NodeFailed)

# Folding may grow constants to this many elements, or to the size of its inputs.
FOLDING_LIMIT = 1 << 20

_RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def is_deterministic(node: Node) -> bool:
    may_train = node.op_type == "Dropout" and len(node.inputs) > 2
    return node.op_type not in _RANDOM_OPS and not may_train and not node.subgraphs


def list_shape_inputs(node: Node) -> list[int]:
    """Return the indices of the inputs whose values determine the output shapes."""
    entry = SHAPE_RULES.find_entry(node)
    indices = entry.traits.shape_inputs if entry else ()
    return [i for i in indices if i < len(node.inputs) and node.inputs[i] is not None]


def infer_exact_outputs(
    node: Node, inputs: Sequence[ValueInfo | None], reference: ReferenceProvider
) -> list[ValueInfo]:
    """Infer the outputs, or raise `Undecided` or one of `INVALID_NODE_ERRORS`."""
    outputs = infer_output_types(node, inputs)
    if entry := SHAPE_RULES.find_entry(node):
        shapes = entry.function(*inputs, **entry.get_keywords(node))
        shapes = shapes if isinstance(shapes, list) else [shapes]
        if any(isinstance(dim, int) and dim < 0 for shape in shapes for dim in shape):
            raise ValueError(f"an output size is negative in shapes {[list(shape) for shape in shapes]}")
        shapes = [tuple(map(limit_expression_size, shape)) for shape in shapes]
        outputs = [ValueInfo(info.dtype, shapes[i]) for i, info in enumerate(outputs)]
    folded = _fold_constants(node, inputs, outputs, reference)
    return folded or shape_arithmetic.propagate_values(node, inputs, outputs, reference)


def infer_outputs(node: Node, inputs: Sequence[ValueInfo | None], reference: ReferenceProvider) -> list[ValueInfo]:
    # An invalid node is not an error yet, because it may be in a branch that never runs.
    with suppress_errors(Undecided, *INVALID_NODE_ERRORS):
        return infer_exact_outputs(node, inputs, reference)
    try:
        return infer_output_types(node, inputs)
    except INVALID_NODE_ERRORS as error:
        reraise_signal_exception(error)
        return [ValueInfo() for _ in node.outputs]


def _fold_constants(
    node: Node, inputs: Sequence[ValueInfo | None], outputs: list[ValueInfo], reference: ReferenceProvider
) -> list[ValueInfo] | None:
    if any(info and info.constant is None for info in inputs) or not is_deterministic(node):
        return None
    arrays = [info.constant if info else None for info in inputs]
    max_elements = max(FOLDING_LIMIT, sum(array.size for array in arrays if array is not None))
    if any(not info.is_tensor or (_count_elements(info.shape or ()) or 0) > max_elements for info in outputs):
        return None
    if reference.refusal(node):
        return None
    results = reference.evaluate_node(node, arrays)
    if not all(isinstance(result, np.ndarray) for result in results):
        return None
    return [ValueInfo.from_array(make_read_only(result)) for result in results]


def _count_elements(shape: Shape) -> int | None:
    count = multiply_dims(shape)
    return count if isinstance(count, int) else None
