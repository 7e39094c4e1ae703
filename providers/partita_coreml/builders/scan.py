"""Cumulative sums."""

import numpy as np

from partita.ir.value_info import get_scalar
from partita.operators.geometry import shape_ops
from partita_coreml.builders.interface import builder
from partita_coreml.mil import Mil, Var
from partita_coreml.tensor_types import NUMERIC_DTYPES


@builder("CumSum", since=11, dtypes=NUMERIC_DTYPES, parameters=(1,), limits="axis not computed")
def cum_sum(mil: Mil, x: Var, axis: np.ndarray, *, exclusive: int, reverse: int) -> Var:
    axis_index = shape_ops.normalize_axis(get_scalar(axis), x.rank)
    return mil.cumsum(x, axis=axis_index, exclusive=bool(exclusive), reverse=bool(reverse))
