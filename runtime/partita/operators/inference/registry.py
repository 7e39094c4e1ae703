"""The table of shape rules, which compute an operator's output shapes from the `ValueInfo` of its inputs.

A rule returns a shape, or a list with one per output. It raises `Undecided` if the result depends on unknown sizes,
and ValueError for invalid input.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partita.operators.registry import OperatorTable


@dataclass(frozen=True)
class ShapeRuleTraits:
    shape_inputs: Sequence[int] = ()  # Indices of the inputs whose values the rule reads.
    # For an operator without a schema: each output's dtype, or the index of the input with the same dtype.
    dtypes: Sequence[np.dtype | int] = ()


SHAPE_RULES = OperatorTable(ShapeRuleTraits)
register_rule = SHAPE_RULES.register
