"""Resize, as gathers with constant weights, because MIL's sampling modes match few of ONNX's."""

import functools
from typing import Any

import numpy as np

from partita.ir.graph import Node
from partita.ir.value_info import get_elements
from partita.operators.geometry import resampling, shape_ops
from partita_coreml.builders.interface import builder, require_attribute_in
from partita_coreml.mil import Mil, Var

_TRANSFORMS = [name for name in resampling.TRANSFORMS if name != resampling.CROP]
_CHECKS = (
    require_attribute_in("mode", "nearest", "linear", "cubic"),
    require_attribute_in("coordinate_transformation_mode", *_TRANSFORMS),
    require_attribute_in("nearest_mode", *resampling.ROUNDINGS),
    require_attribute_in("antialias", 0),
    require_attribute_in("exclude_outside", 0),
)


def _check_attributes(node: Node) -> str | None:
    return next(filter(None, (check(node) for check in _CHECKS)), None)


def _gather_with_clamping(mil: Mil, x: Var, indices: np.ndarray, axis: int) -> Var:
    return mil.gather(x, indices=indices.clip(0, x.shape[axis] - 1).astype(np.int32), axis=axis)


def _interpolate_axis(mil: Mil, x: Var, axis: int, source: np.ndarray, filter_: resampling.Filter) -> Var:
    terms = []
    for offset in range(1 - filter_.radius, filter_.radius + 1):
        indices = np.floor(source) + offset
        weights = filter_.weight(np, np.abs(indices - source))
        axis_weights = weights.reshape(-1, *[1] * (x.rank - axis - 1))
        terms.append(mil.mul(_gather_with_clamping(mil, x, indices, axis), axis_weights))
    return functools.reduce(mil.add, terms)


@builder(
    "Resize", since=11, parameters=(1,), check=_check_attributes, limits="no antialias, exclude_outside or cropping"
)
def resize(
    mil: Mil,
    x: Var,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float = -0.75,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
    **_: Any,
) -> Var:
    filter_ = resampling.make_filters(cubic_coeff_a)[mode]
    transform = resampling.TRANSFORMS[coordinate_transformation_mode]
    targets = shape_ops.get_resize_targets(x.shape, scales, sizes, axes, keep_aspect_ratio_policy)
    for index, target in targets.items():
        size, output = x.shape[index], int(target.size)
        axis = resampling.Axis(size, output, target.scale or output / size)
        if output == size and axis.scale == 1:
            continue
        source = resampling.map_coordinate(np, np.arange(output, dtype=np.float64), axis, transform)
        if filter_:
            x = _interpolate_axis(mil, x, index, source, filter_)
        else:
            x = _gather_with_clamping(mil, x, resampling.ROUNDINGS[nearest_mode](np, source), index)
    return x


@builder("Resize", since=10, check=_check_attributes)
@builder("Upsample", since=7, until=9, check=_check_attributes)
def upsample(mil: Mil, x: Var, scales: Any, *, mode: str) -> Var:
    for keywords in resampling.plan_upsample_passes(get_elements(scales), x.rank):
        x = resize(mil, x, mode=mode, **keywords)
    return x
