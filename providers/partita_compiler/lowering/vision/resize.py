"""Resize and Upsample, one axis at a time: each output is a weighted sum of a few inputs."""

import functools
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Dim, guard_equal
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo, get_elements
from partita.operators.geometry import resampling, shape_ops
from partita.operators.geometry.resampling import ROUNDINGS, TRANSFORMS, Axis, Filter, Rounding, Transform
from partita.operators.geometry.shape_ops import Scaling
from partita_compiler.ir import tensors
from partita_compiler.ir.scalars import IndirectIndex, Scalar, apply_function, make_cast, make_literal, make_select
from partita_compiler.ir.tensors import Indices, Tensor, compute_tensor, replace_indices
from partita_compiler.lowering.common import clamp_scalar, convert_dim_to_scalar
from partita_compiler.lowering.registry import lowering

# Replaces the NumPy namespace in the functions of `resampling`.
_SCALAR_NAMESPACE = SimpleNamespace(
    **{name: functools.partial(apply_function, name) for name in ("abs", "ceil", "floor", "round")},
    maximum=functools.partial(apply_function, "max"),
    where=make_select,
)

CoordinateMap = Callable[[Dim], Scalar]  # From an output index to an input coordinate.


def _create_coordinate_map(size: Dim, target: Scaling, transform: Transform) -> CoordinateMap:
    input_size, output_size = (convert_dim_to_scalar(count, dtypes.FLOAT64) for count in (size, target.size))
    scale = output_size / input_size if target.scale is None else make_literal(target.scale, dtypes.FLOAT64)
    axis = Axis(input_size, output_size, scale)
    return lambda output_index: resampling.map_coordinate(
        _SCALAR_NAMESPACE, convert_dim_to_scalar(output_index, dtypes.FLOAT64), axis, transform
    )


def _get_repeat_factor(size: Dim, target: Scaling, transform: Transform, rounding: Rounding) -> int | None:
    """Return the repeat count if resizing the axis only repeats each element, otherwise None."""
    factor = target.size // size
    if not isinstance(factor, int) or factor < 1 or target.size != size * factor:
        return None
    if target.scale not in (None, factor) or transform is TRANSFORMS["align_corners"]:
        return None
    # The other transforms are translation invariant, so checking two elements is sufficient.
    output_indices = np.arange(2.0 * factor)
    source_indices = rounding(np, resampling.map_coordinate(np, output_indices, Axis(2, 2 * factor, factor), transform))
    return factor if np.array_equal(source_indices, output_indices // factor) else None


def _replace_axis(x: Tensor, axis: int, size: Dim, compute_element: Callable[[Indices], Scalar]) -> Tensor:
    return compute_tensor(tuple(replace_indices(x.shape, [axis], [size])), compute_element)


def _create_sampler(x: Tensor, axis: int, output: Dim, position: CoordinateMap) -> Callable[[Indices], Scalar]:
    """Return a function that loads `x` at the integer-valued `position` along `axis`, clamped to the edges."""
    size = x.shape[axis]
    last = convert_dim_to_scalar(size - 1, dtypes.FLOAT64)
    table = compute_tensor((output,), lambda i: make_cast(clamp_scalar(position(i[0]), 0, last), dtypes.INT64))
    return lambda i: x[replace_indices(i, [axis], [IndirectIndex(table[[i[axis]]], size).dim])]


def _resize_nearest(x: Tensor, axis: int, target: Scaling, transform: Transform, rounding: Rounding) -> Tensor:
    if factor := _get_repeat_factor(x.shape[axis], target, transform, rounding):
        return _replace_axis(x, axis, target.size, lambda i: x[replace_indices(i, [axis], [i[axis] // factor])])
    source = _create_coordinate_map(x.shape[axis], target, transform)
    sample = _create_sampler(
        x, axis, target.size, lambda output_index: rounding(_SCALAR_NAMESPACE, source(output_index))
    )
    return _replace_axis(x, axis, target.size, sample)


def _interpolate_axis(
    x: Tensor, axis: int, target: Scaling, transform: Transform, filter_: Filter, exclude_outside: int
) -> Tensor:
    source, size = _create_coordinate_map(x.shape[axis], target, transform), x.shape[axis]
    offsets = range(1 - filter_.radius, filter_.radius + 1)

    def compute_position(offset: int, output_index: Dim) -> Scalar:
        return apply_function("floor", source(output_index)) + offset

    def compute_weight(offset: int, output_index: Dim) -> Scalar:
        tap = compute_position(offset, output_index)
        value = filter_.weight(_SCALAR_NAMESPACE, apply_function("abs", tap - source(output_index)))
        is_inside = apply_function("and", tap >= 0, tap < convert_dim_to_scalar(size, tap.dtype))
        return make_select(is_inside, value, 0) if exclude_outside else value

    def normalize_weight(offset: int, i: Indices) -> Scalar:
        weight_sum = functools.reduce(operator.add, (compute_weight(other, i[0]) for other in offsets))
        return make_cast(compute_weight(offset, i[0]) / weight_sum, x.dtype)

    taps = [
        (
            _create_sampler(x, axis, target.size, functools.partial(compute_position, offset)),
            compute_tensor((target.size,), functools.partial(normalize_weight, offset)),
        )
        for offset in offsets
    ]

    def compute_element(i: Indices) -> Scalar:
        terms = (sample(i) * weights[[i[axis]]] for sample, weights in taps)
        return functools.reduce(operator.add, terms)

    return _replace_axis(x, axis, target.size, compute_element)


def _is_supported(node: Node) -> bool:
    attributes = node.attributes
    is_exact = attributes["mode"] == "nearest" or node.reads[0].dtype in dtypes.FLOATS
    crops = attributes.get("coordinate_transformation_mode") == resampling.CROP
    return is_exact and not crops and not attributes.get("antialias")


_RESIZE_TRAITS: dict[str, Any] = {
    "handles_half_precision": True,
    "predicate": _is_supported,
    "limits": f"no antialias or {resampling.CROP}; integers only with mode nearest",
}


@lowering("Resize", since=11, **_RESIZE_TRAITS)
def resize(
    out: ValueInfo,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Any = None,
    sizes: ValueInfo | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
    **_: Any,
) -> Tensor:
    filter_ = resampling.make_filters(cubic_coeff_a)[mode]
    transform, rounding = TRANSFORMS[coordinate_transformation_mode], ROUNDINGS[nearest_mode]
    targets = shape_ops.get_resize_targets(x.shape, scales, sizes, axes, keep_aspect_ratio_policy)
    if 0 in x.shape:
        raise ValueError(f"the input has shape {list(x.shape)}; expected no empty axis")
    if filter_ and x.dtype in dtypes.FLOATS_16BIT:
        x = tensors.cast_tensor(x, dtypes.FLOAT32)
    # The last axis needs a per-element gather, so resize it first, before upsampling enlarges the tensor.
    for axis, target in sorted(targets.items(), reverse=True):
        if target.scale in (None, 1) and guard_equal(target.size, x.shape[axis]):
            continue
        if filter_:
            x = _interpolate_axis(x, axis, target, transform, filter_, exclude_outside)
        else:
            x = _resize_nearest(x, axis, target, transform, rounding)
    return x


@lowering("Resize", since=10, **_RESIZE_TRAITS)
@lowering("Upsample", since=7, until=9, **_RESIZE_TRAITS)
def upsample(out: ValueInfo, x: Tensor, scales: Any, *, mode: str) -> Tensor:
    for keywords in resampling.plan_upsample_passes(get_elements(scales), x.rank):
        x = resize(out, x, mode=mode, **keywords)
    return x
