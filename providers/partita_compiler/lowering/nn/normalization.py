"""Normalization operators. Fusion turns each into one kernel with two or three passes over a row."""

import operator
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import guard_equal
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import Scalar, apply_function
from partita_compiler.ir.tensors import Indices, Tensor, Weight, compute_tensor, reduce_tensor, reshape_tensor
from partita_compiler.lowering.common import map_elements
from partita_compiler.lowering.math.reductions import Axes, reduce_mean, square_elements
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.validation import check_shape
from partita_compiler.passes.loop_transforms import split_axes


def _compute_inverse_rms(x: Tensor, axes: Axes, epsilon: float) -> Tensor:
    squares = reduce_mean(square_elements(x), axes)
    return map_elements(lambda value: 1 / apply_function("sqrt", value + epsilon), squares)


def _standardize_tensor(x: Tensor, axes: Axes, epsilon: float) -> list[Tensor]:
    """Return the standardized tensor, the mean and the inverse standard deviation."""
    mean = reduce_mean(x, axes)
    centered = map_elements(operator.sub, x, mean)
    inverse = _compute_inverse_rms(centered, axes, epsilon)
    return [map_elements(operator.mul, centered, inverse), mean, inverse]


def _apply_affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    scaled = map_elements(operator.mul, x, tensors.cast_tensor(scale, x.dtype))
    return scaled if bias is None else map_elements(operator.add, scaled, tensors.cast_tensor(bias, x.dtype))


def reshape_per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Reshape the per-channel vector `values` to broadcast against `x`."""
    channels = x.shape[1] if x.rank > 1 else 1
    check_shape("a per-channel operand", values, channels)
    return reshape_tensor(values, (channels, *[1] * (x.rank - 2)))


def _get_trailing_axes(x: Tensor, axis: int) -> Axes:
    return range(shape_ops.normalize_axis(axis, x.rank), x.rank)


_FLOAT32_TRAITS: dict[str, Any] = {
    "predicate": lambda node: node.attributes.get("stash_type", 1) == 1,
    "limits": "stash_type float32",
    "unsupported_dtypes": [dtypes.FLOAT64],
}


@lowering("LayerNormalization", since=17, **_FLOAT32_TRAITS)
def layer_normalization(
    out: ValueInfo, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int
) -> list[Tensor]:
    result, *statistics = _standardize_tensor(x, _get_trailing_axes(x, axis), epsilon)
    return [_apply_affine(result, scale, bias), *statistics]


@lowering("RMSNormalization", since=23, **_FLOAT32_TRAITS)
def rms_normalization(
    out: ValueInfo, x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int
) -> Tensor:
    inverse = _compute_inverse_rms(x, _get_trailing_axes(x, axis), epsilon)
    return _apply_affine(map_elements(operator.mul, x, inverse), scale, None)


@lowering("InstanceNormalization", since=6)
def instance_normalization(out: ValueInfo, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    # Exporters emit GroupNorm as this operator between two reshapes. Restoring the split axes preserves the layout.
    axes = tensors.make_axes(x.shape)
    spatial_axes = split_axes(axes[2:], x[tensors.get_indices(axes)], shortest=1)[0]
    x = reshape_tensor(x, (*x.shape[:2], *tensors.get_extents(spatial_axes)))
    result = _standardize_tensor(x, range(2, x.rank), epsilon)[0]
    return _apply_affine(result, reshape_per_channel(scale, x), reshape_per_channel(bias, x))


@lowering("GroupNormalization", since=21, **_FLOAT32_TRAITS)
def group_normalization(
    out: ValueInfo, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int
) -> Tensor:
    batch, channels, *spatial_shape = x.shape
    if num_groups < 1 or not guard_equal(channels % num_groups, 0):
        raise ValueError(f"num_groups is {num_groups}; expected a positive divisor of the channel count {channels}")
    groups = reshape_tensor(x, (batch, num_groups, channels // num_groups, *spatial_shape))
    result = reshape_tensor(_standardize_tensor(groups, range(2, groups.rank), epsilon)[0], x.shape)
    return _apply_affine(result, reshape_per_channel(scale, x), reshape_per_channel(bias, x))


def _is_inference_mode(node: Node) -> bool:
    training = node.attributes.get("training_mode") or len(node.outputs) > 1
    return not training and node.attributes.get("spatial", 1) == 1


@lowering("BatchNormalization", since=7, predicate=_is_inference_mode, limits="inference, by channel")
def batch_normalization(
    out: ValueInfo, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float, **_: Any
) -> Tensor:
    if isinstance(scale.source, Weight) and isinstance(variance.source, Weight):
        scales, variances = (t.array.astype(x.dtype) for t in (scale.source, variance.source))
        with np.errstate(all="ignore"):
            factor = tensors.make_weight(scales / np.sqrt(variances + epsilon))
    else:
        scale, variance = (tensors.cast_tensor(values, x.dtype) for values in (scale, variance))
        factor = map_elements(lambda s, v: s / apply_function("sqrt", v + epsilon), scale, variance)
    if scale.shape != variance.shape:
        raise ValueError(f"variance has shape {list(variance.shape)}; expected {list(scale.shape)}, like scale")
    factor, bias, mean = (
        reshape_per_channel(tensors.cast_tensor(values, x.dtype), x) for values in (factor, bias, mean)
    )
    return _apply_affine(map_elements(operator.sub, x, mean), factor, bias)


@lowering("LpNormalization", predicate=lambda node: node.attributes["p"] in (1, 2), limits="p is 1 or 2")
def lp_normalization(out: ValueInfo, x: Tensor, *, axis: int, p: int) -> Tensor:
    terms = map_elements("abs", x) if p == 1 else map_elements(operator.mul, x, x)
    norm = reduce_tensor("add", terms, [shape_ops.normalize_axis(axis, x.rank)])
    norm = norm if p == 1 else map_elements("sqrt", norm)
    return map_elements(lambda value, n: scalars.make_select(apply_function("eq", n, 0), 0, value / n), x, norm)


_MAX_LRN_SIZE = 1 << 16  # The cost is proportional to the window size, even beyond the last channel.


@lowering("LRN")
def lrn(out: ValueInfo, x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    if size > _MAX_LRN_SIZE:
        raise ValueError(f"size is {size}; expected at most {_MAX_LRN_SIZE}")

    def load_square(indices: Indices, offset: Indices) -> Scalar:
        channel = indices[1] + offset[0] - (size - 1) // 2
        value = x[tensors.replace_indices(indices, [1], [channel])]
        return scalars.make_bounds_check([(channel, x.shape[1])], value * value, 0)

    sums = compute_tensor(x.shape, lambda i: tensors.make_reduction("add", (size,), lambda k: load_square(i, k)))

    def normalize_element(value: Scalar, square_sum: Scalar) -> Scalar:
        return value * apply_function("exp", apply_function("log", bias + square_sum * (alpha / size)) * -beta)

    return map_elements(normalize_element, x, sums)
