"""Split and merge loops so that addresses are simple and the innermost loop is long."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from partita.ir import dims
from partita.ir.dims import Dim, Quotient, Symbol
from partita_compiler.ir import kernel_ops
from partita_compiler.ir.kernel_ops import LoopNest
from partita_compiler.ir.scalars import Reduce, Rewriter, Scalar, find_indirect_indices
from partita_compiler.ir.tensors import Axes, delinearize_index, get_extent, get_extents

Body = TypeVar("Body")

_MIN_INNER_EXTENT = 9  # A shorter innermost loop would waste more lanes than its division costs.


def simplify_loop_nest(loop_nest: LoopNest) -> LoopNest:
    def merge_reduction_axes(part: Scalar) -> Scalar:
        if not isinstance(part, Reduce):
            return part
        return Reduce(part.function, *merge_axes(part.axes, part.body))

    axes, stores = split_axes(loop_nest.axes, loop_nest.stores)
    axes, stores = merge_axes(axes, kernel_ops.rewrite_expressions(stores, Rewriter(change=merge_reduction_axes)))
    return LoopNest(axes, stores, loop_nest.origin_ids)


def merge_axes(axes: Axes, body: Body) -> tuple[Axes, Body]:
    """Merge adjacent loops over which every index in `body` is contiguous."""
    merged = list(axes)
    for position in reversed(range(1, len(merged))):
        outer, inner = merged[position - 1 : position + 1]
        if all(_is_contiguous(index, outer, inner) for index in kernel_ops.collect_indices(body)):
            merged_axis = Symbol("i", extent=get_extent(outer) * get_extent(inner))
            body = kernel_ops.rewrite_expressions(body, Rewriter({outer: 0, inner: merged_axis.dim}))
            merged[position - 1 : position + 1] = [merged_axis]
    return tuple(merged), body


def collapse_axes(axes: Sequence[Symbol]) -> tuple[Symbol, dict[Symbol, Dim]]:
    """Return one axis that spans all of `axes`, and each of them as an expression of it."""
    flat = Symbol("i", extent=dims.multiply_dims(get_extents(axes)))
    return flat, dict(zip(axes, delinearize_index(flat.dim, get_extents(axes)), strict=True))


def _is_contiguous(index: Dim, outer: Symbol, inner: Symbol) -> bool:
    # The address of an indirect index's value is also among the body's indices, and is checked separately.
    for indirect_index in find_indirect_indices(index):
        index = dims.substitute_symbols(index, {indirect_index: dims.make_unknown()})
    inner_stride, outer_stride = dims.get_coefficient(index, inner), dims.get_coefficient(index, outer)
    return inner_stride is not None and outer_stride == inner_stride * get_extent(inner)


def iterate_quotients(index: Dim) -> Iterator[Quotient]:
    for monomial in dims.get_terms(index):
        yield from (atom for atom in monomial if isinstance(atom, Quotient))


def split_axes(axes: Axes, body: Any, shortest: int = _MIN_INNER_EXTENT) -> tuple[Axes, Any]:
    """Split a loop over i that uses i // n into two loops, which need no division.

    The innermost loop is split only if at least `shortest` iterations remain in it.
    """
    for quotient in (q for index in kernel_ops.collect_indices(body) for q in iterate_quotients(index)):
        size = quotient.denominator
        for position, axis in enumerate(axes):
            is_long = position < len(axes) - 1 or dims.proves_nonnegative(size - shortest)
            if quotient.numerator == axis.dim and is_long and get_extent(axis) % size == 0:
                outer, inner = Symbol("i", extent=get_extent(axis) // size), Symbol("i", extent=size)
                if (outer.dim * size + inner.dim) // size != outer.dim:
                    continue  # The division would remain, and cause infinite recursion.
                body = kernel_ops.rewrite_expressions(body, Rewriter({axis: outer.dim * size + inner.dim}))
                split = (*axes[:position], outer, inner, *axes[position + 1 :])
                return split_axes(split, body, shortest)
    return axes, body
