"""TopK."""

from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Symbol
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita_compiler.ir.templates import TopK
from partita_compiler.ir.tensors import Tensor, get_indices, make_axes, replace_indices
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.tensor.gather import gather_elements


@lowering("TopK", unsupported_dtypes=(dtypes.INT64, np.dtype(np.uint64), dtypes.BOOL), primitive=TopK)
def top_k(out: ValueInfo, x: Tensor, k: Any, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    axis = shape_ops.normalize_axis(axis, x.rank)
    if out.dims[axis] > x.shape[axis]:
        raise ValueError(f"k is {out.dims[axis]}; expected at most {x.shape[axis]}, the size of axis {axis}")
    axes, candidate = make_axes(out.dims), Symbol("i", extent=x.shape[axis])
    value = x[replace_indices(get_indices(axes), [axis], [candidate.dim])]
    template = TopK(axes, axes[axis], candidate, value, bool(largest))
    positions = Tensor(dtypes.INT64, out.dims, template)
    return [gather_elements(out, x, positions, axis=axis), positions]
