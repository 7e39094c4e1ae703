"""Sampling coordinates and filter weights of Resize.

The functions accept NumPy arrays or the compiler's scalar expressions. `xp` is `numpy`, or a namespace with `abs`,
`ceil`, `floor`, `maximum`, `round` and `where`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Axis(NamedTuple):
    size: Any
    output: Any
    scale: Any
    start: float = 0.0  # The region of interest, as fractions of the axis.
    end: float = 1.0


def _map_half_pixel(xp: Any, index: Any, axis: Axis) -> Any:
    return (index + 0.5) / axis.scale - 0.5


def _map_half_pixel_symmetric(xp: Any, index: Any, axis: Axis) -> Any:
    return _map_half_pixel(xp, index, axis) + (axis.size - axis.output / axis.scale) / 2


def _map_pytorch_half_pixel(xp: Any, index: Any, axis: Axis) -> Any:
    return xp.where(axis.output > 1, _map_half_pixel(xp, index, axis), index)


def _map_align_corners(xp: Any, index: Any, axis: Axis) -> Any:
    return index * (axis.size - 1) / xp.maximum(axis.output - 1, 1)


def _map_crop(xp: Any, index: Any, axis: Axis) -> Any:
    progress = xp.where(axis.output > 1, index / xp.maximum(axis.output - 1, 1), 0.5)
    return (axis.start + progress * (axis.end - axis.start)) * (axis.size - 1)


Transform = Callable[[Any, Any, Axis], Any]
Rounding = Callable[[Any, Any], Any]

CROP = "tf_crop_and_resize"
TRANSFORMS: dict[str, Transform] = {
    "half_pixel": _map_half_pixel,
    "half_pixel_symmetric": _map_half_pixel_symmetric,
    "pytorch_half_pixel": _map_pytorch_half_pixel,
    "align_corners": _map_align_corners,
    "asymmetric": lambda xp, index, axis: index / axis.scale,
    "tf_half_pixel_for_nn": lambda xp, index, axis: (index + 0.5) / axis.scale,
    CROP: _map_crop,
}
ROUNDINGS: dict[str, Rounding] = {
    "round_prefer_floor": lambda xp, source: xp.ceil(source - 0.5),
    "round_prefer_ceil": lambda xp, source: xp.floor(source + 0.5),
    "floor": lambda xp, source: xp.floor(source),
    "ceil": lambda xp, source: xp.ceil(source),
}


def map_coordinate(xp: Any, index: Any, axis: Axis, transform: Transform) -> Any:
    """Return the input coordinate for the output `index`. Both are float64."""
    source = transform(xp, index, axis)
    # Scales and regions are float32, so 3 / 0.6 is slightly below 5. That error must not select another pixel.
    half_steps = xp.round(source * 2) / 2
    is_close = xp.abs(source - half_steps) <= (xp.abs(half_steps) + 1) * 2**-23
    return xp.where(is_close, half_steps, source)


class Filter(NamedTuple):
    weight: Callable[[Any, Any], Any]  # A function of `xp` and the distance to the source coordinate.
    radius: int


def make_filters(cubic_coeff_a: float) -> dict[str, Filter | None]:
    """Return the filter for each value of Resize's `mode`."""

    def compute_cubic_weight(xp: Any, distance: Any) -> Any:
        a = cubic_coeff_a
        near = ((a + 2) * distance - (a + 3)) * (distance * distance) + 1
        far = a * (distance - 1) * ((distance - 2) * (distance - 2))
        return xp.where(distance <= 1, near, xp.where(distance < 2, far, 0))

    triangle = Filter(lambda xp, distance: xp.maximum(1 - distance, 0), 1)
    return {"nearest": None, "linear": triangle, "cubic": Filter(compute_cubic_weight, 2)}


def plan_upsample_passes(scales: list[float], rank: int) -> list[dict[str, Any]]:
    """Express Upsample, or Resize at opset 10, as the keyword arguments of two current Resize operations."""
    if len(scales) != rank:
        raise ValueError(f"scales {scales} has {len(scales)} values; expected {rank}")
    # These versions specify no rounding mode. onnxruntime rounds down to enlarge and up to shrink.
    return [
        {
            "scales": [limit(scale, 1.0) for scale in scales],
            "coordinate_transformation_mode": "asymmetric",
            "nearest_mode": rounding,
        }
        for rounding, limit in (("ceil", min), ("floor", max))
    ]
