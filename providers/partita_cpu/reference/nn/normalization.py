"""Normalization layers."""

import math
from collections.abc import Sequence

import numpy as np

from partita.ir import dtypes
from partita.operators.geometry import shape_ops
from partita.operators.geometry.windows import get_sliding_windows
from partita_cpu.reference.math import reductions
from partita_cpu.reference.nn.sliding_windows import get_tap_views
from partita_cpu.reference.precision import cast_array, compute_in_float32, widen_array
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_broadcasts_to, check_spatial_rank, reshape_per_channel

Arrays = tuple[np.ndarray, ...]


def _compute_moments(x: np.ndarray, axes: tuple[int, ...]) -> Arrays:
    mean = reductions.reduce_mean(x, axes)
    return mean, reductions.reduce_mean(np.square(x - mean), axes)


def _standardize_values(x: np.ndarray, axes: tuple[int, ...], epsilon: float) -> Arrays:
    """Return `x` scaled to mean 0 and variance 1, its mean, and its inverse standard deviation."""
    mean, variance = _compute_moments(x, axes)
    inverse_deviation = 1 / np.sqrt(variance + epsilon)
    return (x - mean) * inverse_deviation, mean, inverse_deviation


def _cast_to_stash_type(x: np.ndarray, stash_type: int) -> np.ndarray:
    """Cast `x` for computing statistics. `stash_type` may raise the precision, but never lowers it."""
    return cast_array(x, dtypes.FLOAT64) if dtypes.from_onnx(stash_type) == dtypes.FLOAT64 else widen_array(x)


def _get_trailing_axes(x: np.ndarray, axis: int) -> tuple[int, ...]:
    return tuple(range(shape_ops.normalize_axis(axis, x.ndim), x.ndim))


@register_kernel("BatchNormalization", since=14)
def batch_normalization(
    x: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> Arrays:
    """Return the result and, in training mode, the running mean and variance followed by those of the batch."""
    data = widen_array(x[:, None] if x.ndim == 1 else x)
    parameters = {"scale": scale, "bias": bias, "mean": mean, "variance": variance}
    gain, shift, *input_statistics = (
        reshape_per_channel(name, widen_array(value), data) for name, value in parameters.items()
    )
    statistics = _compute_moments(data, (0, *range(2, data.ndim))) if training_mode else tuple(input_statistics)
    result = (data - statistics[0]) * (gain / np.sqrt(statistics[1] + epsilon)) + shift
    result = cast_array(result, x.dtype).reshape(x.shape)
    if not training_mode:
        return (result,)
    running = [old * momentum + new * (1 - momentum) for old, new in zip(input_statistics, statistics, strict=True)]
    return result, *(cast_array(statistic, mean.dtype).ravel() for statistic in (*running, *statistics))


@register_kernel("BatchNormalization", since=7)
def batch_normalization_7(
    x: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    output_count: int,
) -> Arrays:
    """Run BatchNormalization before opset 14, where requesting the statistics outputs enables training mode."""
    operands = [x, scale, bias, mean, variance]
    if not spatial:  # Each activation has its own statistics, as if it were a channel.
        rows = x.reshape(len(x), math.prod(x.shape[1:]))
        operands = [rows, *(operand.ravel() for operand in operands[1:])]
    result, *statistics = batch_normalization(
        *operands, epsilon=epsilon, momentum=momentum, training_mode=output_count > 1
    )
    return result.reshape(x.shape), *(statistic.reshape(mean.shape) for statistic in statistics)


@register_kernel("LayerNormalization", since=17)
def layer_normalization(
    x: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> Arrays:
    result, *statistics = _standardize_values(_cast_to_stash_type(x, stash_type), _get_trailing_axes(x, axis), epsilon)
    check_broadcasts_to("scale", scale, x.shape)
    result *= widen_array(scale)
    if bias is not None:
        check_broadcasts_to("bias", bias, x.shape)
        result += widen_array(bias)
    stash_dtype = dtypes.from_onnx(stash_type)
    return cast_array(result, x.dtype), *(cast_array(statistic, stash_dtype) for statistic in statistics)


@register_kernel("RMSNormalization", since=23)
def rms_normalization(x: np.ndarray, scale: np.ndarray, *, axis: int, epsilon: float, stash_type: int) -> np.ndarray:
    check_broadcasts_to("scale", scale, x.shape)
    x = _cast_to_stash_type(x, stash_type)
    root_mean_square = np.sqrt(reductions.reduce_mean(x * x, _get_trailing_axes(x, axis)) + epsilon)
    return cast_array(x / root_mean_square * widen_array(scale), scale.dtype)


@register_kernel("InstanceNormalization", since=6)
@compute_in_float32
def instance_normalization(x: np.ndarray, scale: np.ndarray, bias: np.ndarray, *, epsilon: float) -> np.ndarray:
    check_spatial_rank(x)
    result = _standardize_values(x, _get_trailing_axes(x, 2), epsilon)[0]
    return result * reshape_per_channel("scale", scale, x) + reshape_per_channel("bias", bias, x)


def _get_group_size(x: np.ndarray, num_groups: int) -> int:
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(
            f"num_groups is {num_groups}; expected a divisor of the channel count of shape {list(x.shape)}"
        )
    return x.shape[1] // num_groups


@register_kernel("GroupNormalization", since=21)
@compute_in_float32
def group_normalization(
    x: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: int = 1,
) -> np.ndarray:
    length = _get_group_size(x, num_groups) * math.prod(x.shape[2:])
    groups = _cast_to_stash_type(x, stash_type).reshape(len(x), num_groups, length)
    result = _standardize_values(groups, (2,), epsilon)[0].reshape(x.shape)
    return result * reshape_per_channel("scale", scale, x) + reshape_per_channel("bias", bias, x)


@register_kernel("GroupNormalization", since=18)
def group_normalization_18(
    x: np.ndarray, scale: np.ndarray, bias: np.ndarray, *, num_groups: int, epsilon: float
) -> np.ndarray:
    size = _get_group_size(x, num_groups)
    scale, bias = scale.repeat(size), bias.repeat(size)
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@register_kernel("LpNormalization")
@compute_in_float32
def lp_normalization(x: np.ndarray, *, axis: int, p: int) -> np.ndarray:
    if p not in (1, 2):
        raise ValueError(f"p is {p}; expected 1 or 2")
    compute_norm = reductions.reduce_l1 if p == 1 else reductions.reduce_l2
    norm = compute_norm(x, (shape_ops.normalize_axis(axis, x.ndim),))
    return np.where(norm == 0, 0, x / norm)


@register_kernel("LRN")
@compute_in_float32
def lrn(x: np.ndarray, *, size: int, alpha: float, beta: float, bias: float) -> np.ndarray:
    check_spatial_rank(x)
    windows = get_sliding_windows(x.shape[1:2], kernel_shape=[size], auto_pad="SAME_UPPER")
    square_sums = np.asarray(sum(get_tap_views(np.moveaxis(x * x, 1, -1), windows)))
    return x / (bias + alpha / size * np.moveaxis(square_sums, -1, 1)) ** beta


@register_kernel("MeanVarianceNormalization", since=9)
@compute_in_float32
def mean_variance_normalization(x: np.ndarray, *, axes: Sequence[int], epsilon: float = 1e-9) -> np.ndarray:
    reduced_axes = tuple(shape_ops.get_reduced_axes(x.ndim, axes))
    if not x.size:
        return x
    centered = x - x.mean(reduced_axes, keepdims=True)
    return centered / (np.sqrt(np.square(centered).mean(reduced_axes, keepdims=True)) + epsilon)
