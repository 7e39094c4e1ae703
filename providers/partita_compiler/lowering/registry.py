"""The table of lowerings.

A lowering takes the `ValueInfo` of the node's first output, then the inputs as tensors, and returns a tensor or a list
of tensors. A shape input is passed as a `ValueInfo`. The operator also needs a shape inference rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from partita.ir.graph import Node
from partita.operators.registry import OperatorTable


@dataclass(frozen=True)
class LoweringTraits:
    is_data_movement: bool = False  # It only copies, selects or fills elements.
    handles_half_precision: bool = False  # It converts float16 and bfloat16 operands itself.
    unsupported_dtypes: Sequence[np.dtype] = ()  # Applies to the first input.
    predicate: Callable[[Node], object] | None = None  # True for the nodes that it supports.
    limits: str = ""  # Describes `predicate`, for refusals and the support table.
    primitive: type | None = None  # A required primitive that only some back ends implement.
    needs_primitive: Callable[[Node], bool] | None = None  # Selects the nodes that need `primitive`, if not all do.
    provider_attributes: Sequence[str] = ()  # Provider attributes that are passed as keyword arguments.

    def needs_widening(self, node: Node) -> bool:
        """Return whether the node's float16 and bfloat16 operands are upcast to float32 before lowering."""
        copies_16bit_values = self.is_data_movement and not node.has_half_constants
        return not (copies_16bit_values or self.handles_half_precision)


LOWERINGS = OperatorTable(LoweringTraits)
lowering = LOWERINGS.register
