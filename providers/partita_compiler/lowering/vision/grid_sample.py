"""GridSample: samples an image at data-dependent positions."""

import functools
import itertools
import operator
from typing import NamedTuple

from partita.ir import dtypes
from partita.ir.dims import Dim, guard_equal
from partita.ir.value_info import ValueInfo
from partita_compiler.ir.scalars import IndirectIndex, Operand, Scalar, apply_function, make_cast, make_select
from partita_compiler.ir.tensors import Indices, Tensor, cast_tensor, compute_tensor
from partita_compiler.lowering.common import clamp_scalar, convert_dim_to_scalar
from partita_compiler.lowering.math.elementwise import is_nan
from partita_compiler.lowering.registry import lowering


class Tap(NamedTuple):
    """One pixel that contributes to a sample, along one axis."""

    pixel_index: Dim
    is_inside: Scalar
    weight: Operand


def clamp_position(position: Scalar, size: Dim) -> Scalar:
    return clamp_scalar(position, 0, convert_dim_to_scalar(size - 1, position.dtype))


def _denormalize_position(normalized: Scalar, size: Dim, padding_mode: str, align_corners: int) -> Scalar:
    """Convert a coordinate in [-1, 1] to pixels, and apply `padding_mode` to positions outside the image."""
    start = 0.0 if align_corners else -0.5
    span = convert_dim_to_scalar(size - bool(align_corners), normalized.dtype)
    offset = (normalized + 1) * span / 2
    if padding_mode == "reflection":
        period = apply_function("max", span + span, 1)
        offset = apply_function("abs", offset - apply_function("round", offset / period) * period)
    return offset + start if padding_mode == "zeros" else clamp_position(offset + start, size)


def compute_taps(position: Scalar, size: Dim, mode: str) -> list[Tap]:
    def make_tap(pixel: Scalar, weight: Operand) -> Tap:
        clamped = clamp_position(make_select(is_nan(pixel), 0, pixel), size)
        index = IndirectIndex(make_cast(clamped, dtypes.INT64), size).dim
        return Tap(index, apply_function("eq", clamped, pixel), weight)

    if mode == "nearest":
        return [make_tap(apply_function("round", position), 1)]
    lower = apply_function("floor", position)
    return [make_tap(lower, 1 - (position - lower)), make_tap(lower + 1, position - lower)]


def interpolate_taps(x: Tensor, leading_indices: Indices, taps: list[list[Tap]]) -> Scalar:
    """Return the weighted sum over all combinations of each axis's taps. Pixels outside the image are 0."""

    def weight_corner(corner: tuple[Tap, ...]) -> Scalar:
        value = x[[*leading_indices, *(tap.pixel_index for tap in corner)]]
        is_inside = functools.reduce(functools.partial(apply_function, "and"), (t.is_inside for t in corner))
        weight = functools.reduce(operator.mul, (tap.weight for tap in corner))
        return make_select(is_inside, value, 0) * weight

    return functools.reduce(operator.add, map(weight_corner, itertools.product(*taps)))


@lowering(
    "GridSample",
    since=16,
    predicate=lambda node: (
        node.attributes["mode"] in ("nearest", "linear", "bilinear")
        and node.attributes["padding_mode"] in ("zeros", "border", "reflection")
        and node.reads[0].dtype in dtypes.FLOATS
    ),
    limits="floats; modes nearest and linear",
)
def grid_sample(out: ValueInfo, x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Tensor:
    sizes = x.shape[2:]
    is_compatible = grid.rank == x.rank and guard_equal(grid.shape[0], x.shape[0])
    if not (is_compatible and sizes and guard_equal(grid.shape[-1], len(sizes))) or 0 in sizes:
        raise ValueError(f"input {x.shape} and grid {grid.shape}; expected [N, C, *sizes > 0] and [N, ..., len(sizes)]")

    def compute_positions(axis: int) -> Tensor:
        column = len(sizes) - 1 - axis  # The grid lists coordinates in reverse axis order.
        positions = compute_tensor(
            grid.shape[:-1],
            lambda i: _denormalize_position(grid[[*i, column]], sizes[axis], padding_mode, align_corners),
        )
        return cast_tensor(positions, x.dtype)

    positions = list(map(compute_positions, range(len(sizes))))

    def sample_element(i: Indices) -> Scalar:
        axis_positions = zip(positions, sizes, strict=True)
        return interpolate_taps(x, i[:2], [compute_taps(p[[i[0], *i[2:]]], n, mode) for p, n in axis_positions])

    return compute_tensor(out.dims, sample_element)
