"""The op builder interface: a support check, and a function that adds MIL operations.

The function takes a `Mil`, the node's inputs by position and its attributes by keyword. Inputs are MIL variables of
static shape, except that shape inputs, `parameters` and `constants` are needed at build time and are arrays. It returns
a variable or a list of variables. Each is then reshaped and cast to match the node's output, so axes of size 1 may
remain.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from partita.ir import dtypes
from partita.ir.graph import Node, Value
from partita.operators.inference.element_types import list_allowed_dtypes
from partita.operators.inference.outputs import list_shape_inputs
from partita.operators.registry import Function, OperatorEntry, OperatorTable
from partita.provider import OpSupport
from partita_coreml import tensor_types
from partita_coreml.mil import Mil, Var

# Returns the reason to refuse a node, or None. Neighbouring nodes are accessible through the node's values.
Check = Callable[[Node], str | None]


@dataclass(frozen=True)
class BuilderTraits:
    """The nodes that a builder supports."""

    dtypes: tuple[np.dtype, ...] = tensor_types.FLOATS  # Applies to the first input.
    constants: tuple[int, ...] = ()  # Positions of inputs that must be constants.
    # Positions of inputs that must be constants or inputs of the model. A new value recompiles.
    parameters: tuple[int, ...] = ()
    outputs: int | None = 1  # The number of outputs that it computes; None for all.
    skips_empty: bool = False  # It accepts an empty input, which is passed as None.
    check: Check | None = None
    limits: str = ""  # For the support table.


_BUILDERS = OperatorTable(BuilderTraits)


def builder(*op_types: str, since: int = 1, until: int | None = None, **traits: Any) -> Callable[[Function], Function]:
    """Register a builder. The keywords are the fields of `BuilderTraits`."""
    return _BUILDERS.register(*op_types, since=since, until=until, **traits)


@dataclass(frozen=True)
class OpBuilder:
    entry: OperatorEntry[BuilderTraits]

    @property
    def traits(self) -> BuilderTraits:
        return self.entry.traits

    def get_static_inputs(self, node: Node) -> dict[int, Value]:
        """Return the inputs whose values are needed at build time, by position."""
        positions = {*list_shape_inputs(node), *self.traits.constants, *self.traits.parameters}
        return {i: value for i, value in enumerate(node.inputs) if value and i in positions}

    def get_program_values(self, node: Node) -> list[Value]:
        """Return the inputs and outputs that become variables of the program."""
        static_inputs = self.get_static_inputs(node)
        data = [value for i, value in enumerate(node.inputs) if value and i not in static_inputs]
        return data + node.outputs[: self.traits.outputs]

    def get_refusal(self, node: Node) -> str | None:
        if mismatch := self.entry.get_signature_mismatch(node, leading=1):
            return mismatch
        for value in self.get_program_values(node):
            if reason := tensor_types.get_tensor_refusal(value.name, value.info):
                return reason
        if (first := node.inputs[0]) and first.dtype not in self.traits.dtypes:
            return f"the {node.op_type} builder does not support {dtypes.get_name(first.dtype)}"
        for position, value in self.get_static_inputs(node).items():
            if value.constant is None and position in self.traits.constants:
                return f"'{value.name}' must be a constant"
            if value.constant is None and position in self.traits.parameters and value.producer:
                return f"'{value.name}' must be a constant or an input of the model"
        for value in node.outputs[self.traits.outputs or len(node.outputs) :]:
            if value.consumers or value.is_output:
                return f"its optional output '{value.name}' is used"
        return self.traits.check(node) if self.traits.check else None

    def add_operations(self, mil: Mil, node: Node, operands: Sequence[Any]) -> list[Var]:
        results = self.entry.function(mil, *operands, **self.entry.get_keywords(node))
        return list(results) if isinstance(results, list | tuple) else [results]


def find_builder(node: Node) -> OpBuilder | None:
    entry = _BUILDERS.find_entry(node)
    return OpBuilder(entry) if entry else None


def list_supported_ops() -> Iterator[OpSupport]:
    for versions in _BUILDERS:
        newest = versions[0]
        op_type, traits = newest.op_type, newest.traits
        # Where's first input is its condition, but support tables list the dtypes of its branches.
        supported = {d.name for d in (tensor_types.ALL_DTYPES if op_type == "Where" else traits.dtypes)}
        allowed = list_allowed_dtypes("", op_type, newest.until or onnx.defs.onnx_opset_version())
        names = tuple(name for name in allowed if name in supported)
        yield OpSupport("", op_type, (versions[-1].since, newest.until), names, traits.limits)


def require_attribute_in(name: str, *values: Any) -> Check:
    """Create a check that the attribute `name` is absent or one of `values`."""

    def check_attribute(node: Node) -> str | None:
        value = node.attributes.get(name, values[0])
        return None if value in values else f"{name} is {value!r}; Core ML supports one of {values}"

    return check_attribute
