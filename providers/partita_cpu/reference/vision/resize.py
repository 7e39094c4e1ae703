"""Resize and Upsample, one axis at a time: each output is a weighted sum of a few inputs."""

import functools
import math
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.value_info import get_elements
from partita.operators.geometry import resampling, shape_ops
from partita.operators.geometry.resampling import ROUNDINGS, TRANSFORMS, Axis, Filter
from partita_cpu.reference.precision import cast_array, widen_array
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import get_option


def _reshape_for_axis(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return values.reshape(-1, *[1] * (rank - axis - 1))


def _interpolate_axis(
    x: np.ndarray, axis: int, source: np.ndarray, filter_: Filter, width: float, exclude_outside: int
) -> np.ndarray:
    """Interpolate with `filter_` scaled by `width`. Out-of-range taps repeat the edge, unless `exclude_outside`."""
    size, radius = x.shape[axis], math.ceil(filter_.radius * width)
    taps = np.floor(source).astype(np.intp) + np.arange(1 - radius, radius + 1)[:, None]
    weights = filter_.weight(np, np.abs(taps - source) / width)
    if exclude_outside:
        weights *= (taps >= 0) & (taps < size)
    weights /= weights.sum(axis=0)
    terms = (
        x.take(tap, axis, mode="clip") * _reshape_for_axis(weight.astype(x.dtype), axis, x.ndim)
        for tap, weight in zip(taps, weights, strict=True)
    )
    return functools.reduce(np.add, terms)


def _plan_axes(x: np.ndarray, targets: dict[int, shape_ops.Scaling], roi: list[float]) -> dict[int, Axis]:
    if len(roi) != 2 * len(targets):
        raise ValueError(f"roi has {len(roi)} values; expected {2 * len(targets)}")
    axes = {}
    for (index, target), start, end in zip(targets.items(), roi, roi[len(targets) :], strict=False):
        size, output = x.shape[index], int(target.size)
        if output and not size:
            raise ValueError(f"axis {index} has size 0, so it cannot be resized to {output}")
        axes[index] = Axis(size, output, target.scale or output / max(size, 1), start, end)
    return axes


@register_kernel("Resize", since=11)
def resize(
    x: np.ndarray,
    roi: np.ndarray | None = None,
    scales: Any = None,
    sizes: np.ndarray | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> np.ndarray:
    filter_ = get_option("mode", mode, resampling.make_filters(cubic_coeff_a))
    transform = get_option("coordinate_transformation_mode", coordinate_transformation_mode, TRANSFORMS)
    rounding = get_option("nearest_mode", nearest_mode, ROUNDINGS)
    targets = shape_ops.get_resize_targets(x.shape, scales, sizes, axes, keep_aspect_ratio_policy)
    is_crop = coordinate_transformation_mode == resampling.CROP
    full_roi = [0.0] * len(targets) + [1.0] * len(targets)
    plan = _plan_axes(x, targets, (is_crop and get_elements(roi)) or full_roi)
    shape = [plan[index].output if index in plan else size for index, size in enumerate(x.shape)]
    if 0 in shape:
        return np.empty(shape, x.dtype)

    is_integer = x.dtype in dtypes.INTEGERS
    result = x if filter_ is None else x.astype(np.float64) if is_integer else widen_array(x)
    is_outside = np.array(False)
    for index, axis in plan.items():
        if axis == (axis.size, axis.size, 1, 0, 1):
            continue
        source = resampling.map_coordinate(np, np.arange(axis.output, dtype=np.float64), axis, transform)
        if is_crop:
            is_outside = is_outside | _reshape_for_axis((source < 0) | (source > axis.size - 1), index, x.ndim)
        if filter_ is None:
            result = result.take(rounding(np, source).astype(np.intp), index, mode="clip")
        else:
            width = max(1 / axis.scale, 1) if antialias else 1
            result = _interpolate_axis(result, index, source, filter_, width, exclude_outside)
    if filter_ and is_integer:
        result = np.clip(np.rint(result), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    result = cast_array(result, x.dtype)
    return np.where(is_outside, cast_array(extrapolation_value, x.dtype), result) if is_outside.any() else result


@register_kernel("Resize", since=10)
@register_kernel("Upsample", since=7, until=9)
def upsample(x: np.ndarray, scales: Any, *, mode: str) -> np.ndarray:
    result = widen_array(x)
    for keywords in resampling.plan_upsample_passes(get_elements(scales), x.ndim):
        result = resize(result, mode=mode, **keywords)
    return cast_array(result, x.dtype)
