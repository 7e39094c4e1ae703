"""Choose the order of each tensor's axes in memory."""

from collections.abc import Sequence

from partita.ir import dims
from partita.ir.dims import Dim
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.tensors import Attention, Compute, Contraction, Input, Load, SizeEstimator, Tensor, Weight


def get_axis_order(tensor: Tensor) -> tuple[int, ...]:
    return tuple(range(tensor.rank)) if tensor.order is None else tensor.order


def compute_address(tensor: Tensor, indices: tensors.Indices) -> Dim:
    order = get_axis_order(tensor)
    return tensors.linearize_index([indices[axis] for axis in order], tuple(tensor.shape[axis] for axis in order))


def assign_layouts(graph: Sequence[Tensor], outputs: Sequence[Tensor], estimate: SizeEstimator) -> None:
    """Give each tensor the layout that a contraction requests for it, or else that of its operands.

    This keeps the channels-last layout between convolutions without a rule for any operator.
    """
    for tensor in outputs:
        tensor.order = tuple(range(tensor.rank))
    for tensor in graph:
        if isinstance(tensor.source, Contraction):
            _request_contiguous_reduction(tensor.source)
    for tensor in graph:
        if tensor.order is None:
            tensor.order = _choose_default_order(tensor, estimate)


def _request_contiguous_reduction(contraction: Contraction) -> None:
    for load in scalars.iterate_subexpressions(contraction.left):
        if isinstance(load, Load) and not isinstance(load.tensor.source, Input | Weight):
            inner = tensors.find_axes_using(load, contraction.reduction_axes[-1])
            is_grouped = load.dtype.itemsize < 4  # Adjacent elements of the reduction axis are read as one word.
            if load.tensor.order is None and (len(inner) > 1 or contraction.convolution or is_grouped):
                load.tensor.order = _move_axes_last(load.tensor.rank, inner)
            if is_grouped and isinstance(copy := load.tensor.source, Compute):
                _request_merged_axes(copy.substitute_indices(load.indices), contraction.reduction_axes[-1])


def _request_merged_axes(expression: scalars.Scalar, axis: dims.Symbol) -> None:
    """Keep adjacent those axes of an operand that `axis` spans, such as heads and features."""
    for load in scalars.iterate_subexpressions(expression):
        if isinstance(load, Load) and not isinstance(load.tensor.source, Input | Weight):
            inner = tensors.find_axes_using(load, axis)
            if load.tensor.order is None and len(inner) > 1:
                load.tensor.order = _move_axes_last(load.tensor.rank, inner)


def _move_axes_last(rank: int, last: Sequence[int]) -> tuple[int, ...]:
    return (*(axis for axis in range(rank) if axis not in last), *last)


def _choose_default_order(tensor: Tensor, estimate: SizeEstimator) -> tuple[int, ...]:
    match tensor.source:
        case Weight(array):
            return tuple(sorted(range(tensor.rank), key=lambda axis: -array.strides[axis]))
        case Contraction(axes, left=left):
            return _move_axes_last(tensor.rank, [i for i, a in enumerate(axes) if a not in left.symbols])
        case Attention(axes, value_axis=value_axis):
            return _move_axes_last(tensor.rank, [axes.index(value_axis)])
        case Compute() as source:
            return _inherit_operand_order(source, estimate)
    return get_axis_order(tensor)


def _find_dominant_load(source: Compute) -> Load | None:
    """Return the load that depends on the most axes."""

    def get_priority(load: Load) -> tuple[int, bool, int]:
        is_computed = not isinstance(load.tensor.source, Weight)
        return len(load.symbols.intersection(source.axes)), is_computed, load.tensor.origin_id

    return max(tensors.find_loads(source), key=get_priority, default=None)


def predict_innermost_axes(tensor: Tensor, max_distance: int = 24) -> list[int]:
    """Predict, before layout assignment, which axes of `tensor` will be innermost in memory."""
    source = tensor.source
    if (
        tensor.order is None
        and max_distance
        and isinstance(source, Compute)
        and (dominant := _find_dominant_load(source))
    ):
        inner = [dominant.indices[axis] for axis in predict_innermost_axes(dominant.tensor, max_distance - 1)]
        used = set().union(*map(dims.get_symbols, inner))
        if axes := [position for position, axis in enumerate(source.axes) if axis in used]:
            return axes
    return list(get_axis_order(tensor)[-1:])


def _inherit_operand_order(source: Compute, estimate: SizeEstimator) -> tuple[int, ...]:
    order = list(range(len(source.axes)))
    dominant = _find_dominant_load(source)
    if dominant is None or isinstance(dominant.tensor.source, Weight):
        return tuple(order)
    if dominant.indices == tensors.get_indices(source.axes):
        return get_axis_order(dominant.tensor)
    address = compute_address(dominant.tensor, dominant.indices)
    origin: dict[dims.Symbol, Dim] = {s: 0 for s in dims.get_symbols(address) if s.extent is not None}
    start = dims.substitute_symbols(address, origin)
    strides = {}
    for position, axis in enumerate(source.axes):
        if axis in origin:
            # The mean stride, since an index such as i // 2 does not change in every iteration.
            last = max(estimate(axis.extent or 1) - 1, 1)
            distance = dims.substitute_symbols(address, origin | {axis: last}) - start
            if distance != 0:
                strides[position] = abs(estimate(distance)) / last
    for order_index, position in zip(strides, sorted(strides, key=lambda p: -strides[p]), strict=True):
        order[order_index] = position
    return tuple(order)
