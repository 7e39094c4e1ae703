"""CumSum and CumProd."""

from functools import partial

from partita.ir import dtypes
from partita.ir.dims import Dim, guard_equal
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import Index, Scalar, make_select
from partita_compiler.ir.templates import Scatter, make_scatter
from partita_compiler.ir.tensors import Indices, Tensor, compute_tensor, replace_indices
from partita_compiler.lowering.registry import lowering

_MAX_SHORT_AXIS_SIZE = 32  # Up to this size, each output is an independent reduction, which all back ends support.


def _is_short_axis(size: Dim) -> bool:
    return isinstance(size, int) and size <= _MAX_SHORT_AXIS_SIZE


def _has_constant_axis(node: Node) -> bool:
    axis = node.reads[-1].constant
    return axis is not None and axis.size == 1 and axis.dtype in dtypes.INTEGERS


def _may_have_long_axis(node: Node) -> bool:
    shape, axis = node.reads[0].shape, node.reads[-1].constant
    if shape is None or axis is None or not _has_constant_axis(node):
        return True
    return not (-len(shape) <= axis.item() < len(shape) and _is_short_axis(shape[axis.item()]))


def _lower_scan(function: str, out: ValueInfo, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    assert isinstance(axis.source, tensors.Weight)
    axis_index = shape_ops.normalize_axis(axis.source.array.item(), x.rank)
    size, identity_value = x.shape[axis_index], scalars.get_identity_value(function, x.dtype)

    def load_term(i: Indices, k: Indices) -> Scalar:
        distance = Index(k[0] - i[axis_index] if reverse else i[axis_index] - k[0])
        return make_select(distance >= bool(exclusive), x[replace_indices(i, [axis_index], k)], identity_value)

    if _is_short_axis(size) or guard_equal(size, 1):
        return compute_tensor(x.shape, lambda i: tensors.make_reduction(function, (size,), partial(load_term, i)))

    def advance_indices(i: Indices, offset: int) -> Indices:
        position = i[axis_index] + offset
        return replace_indices(i, [axis_index], [size - 1 - position if reverse else position])

    return make_scatter(
        compute_tensor(x.shape, lambda _: identity_value) if exclusive else x,
        tuple(replace_indices(x.shape, [axis_index], [size - 1])),
        lambda i: advance_indices(i, 1),
        lambda i: advance_indices(i, 0),
        lambda i: x[advance_indices(i, 0 if exclusive else 1)],
        function,
    )


for _op_type, _function, _since in (("CumSum", "add", 11), ("CumProd", "mul", 26)):
    lowering(
        _op_type,
        since=_since,
        predicate=_has_constant_axis,
        limits=f"a constant axis; on a GPU, of a fixed size of at most {_MAX_SHORT_AXIS_SIZE}",
        primitive=Scatter,
        needs_primitive=_may_have_long_axis,
    )(partial(_lower_scan, _function))
