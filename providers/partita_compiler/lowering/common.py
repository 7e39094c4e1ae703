"""Expression helpers that several operator families share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from partita.ir.dims import Dim
from partita.ir.value_info import ValueInfo
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import Index, Operand, Scalar, apply_function, make_cast, make_literal
from partita_compiler.ir.tensors import Tensor


def map_elements(operation: Callable[..., Scalar] | str, x: Tensor, *others: Tensor) -> Tensor:
    """Apply `operation`, a function or a primitive's name, to `x` and to `others`, which broadcast to `x`."""
    function = (lambda *operands: apply_function(operation, *operands)) if isinstance(operation, str) else operation
    return tensors.compute_elementwise(x.shape, function, x, *others)


def convert_dim_to_scalar(count: Dim, dtype: np.dtype) -> Scalar:
    return scalars.make_literal(count, dtype) if isinstance(count, int) else make_cast(Index(count), dtype)


def fill_tensor(out: ValueInfo, value: Any) -> Tensor:
    return tensors.compute_tensor(out.dims, lambda _: make_literal(value, np.dtype(out.dtype)))


def clamp_scalar(value: Scalar, low: Operand, high: Operand) -> Scalar:
    return apply_function("min", apply_function("max", value, low), high)


def get_channels_last_order(rank: int, channel_axes: int = 1) -> tuple[int, ...]:
    return 0, *range(1 + channel_axes, rank), *range(1, 1 + channel_axes)
