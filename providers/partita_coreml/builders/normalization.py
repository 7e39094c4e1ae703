"""Normalization operators."""

from collections.abc import Sequence

import numpy as np

from partita.ir.graph import Node
from partita.operators.geometry import shape_ops
from partita_coreml.builders.interface import builder, require_attribute_in
from partita_coreml.builders.reductions import reduce_axes, reduce_l1, reduce_l2
from partita_coreml.mil import Mil, Var


def _get_trailing_axes(x: Var, axis: int) -> list[int]:
    return list(range(shape_ops.normalize_axis(axis, x.rank), x.rank))


def _check_inference_mode(node: Node) -> str | None:
    if node.attributes.get("training_mode") or len(node.outputs) > 1:
        return "it is in training mode"
    return require_attribute_in("spatial", 1)(node)


@builder(
    "BatchNormalization",
    since=7,
    constants=(1, 2, 3, 4),
    check=_check_inference_mode,
    limits="inference; constant statistics",
)
def batch_normalization(
    mil: Mil,
    x: Var,
    scale: np.ndarray,
    bias: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    *,
    epsilon: float,
    **_: float,
) -> Var:
    factor = scale / np.sqrt(variance.astype(np.float64) + epsilon)
    shape = -1, *[1] * (x.rank - 2)
    centered = mil.sub(x, mean.reshape(shape))
    return mil.add(mil.mul(centered, factor.reshape(shape)), bias.reshape(shape))


@builder("LayerNormalization", since=17, limits="no statistics as outputs")
def layer_normalization(
    mil: Mil, x: Var, scale: Var, bias: Var | None = None, *, axis: int, epsilon: float, stash_type: int
) -> Var:
    result = mil.mul(mil.layer_norm(x, axes=_get_trailing_axes(x, axis), epsilon=epsilon), scale)
    return result if bias is None else mil.add(result, bias)


@builder("RMSNormalization", since=23)
def rms_normalization(mil: Mil, x: Var, scale: Var, *, axis: int, epsilon: float, stash_type: int) -> Var:
    mean_square = reduce_axes(mil, "mean", mil.mul(x, x), _get_trailing_axes(x, axis))
    return mil.mul(mil.real_div(x, mil.sqrt(mil.add(mean_square, epsilon))), scale)


@builder("GroupNormalization", since=18)
def group_normalization(
    mil: Mil, x: Var, scale: Var, bias: Var, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Var:
    """Normalize each group. `scale` and `bias` are per group in opset 18, and per channel in opset 21."""
    groups = mil.layer_norm(mil.reshape(x, (x.shape[0], num_groups, -1)), axes=[2], epsilon=epsilon)
    rows = mil.reshape(groups, (x.shape[0], *scale.shape, -1))
    return mil.add(mil.mul(rows, mil.reshape_per_channel(scale, 3)), mil.reshape_per_channel(bias, 3))


@builder("InstanceNormalization", since=6)
def instance_normalization(mil: Mil, x: Var, scale: Var, bias: Var, *, epsilon: float) -> Var:
    return group_normalization(mil, x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@builder("LpNormalization", check=require_attribute_in("p", 1, 2))
def lp_normalization(mil: Mil, x: Var, *, axis: int, p: int) -> Var:
    norm = (reduce_l1 if p == 1 else reduce_l2)(mil, x, [shape_ops.normalize_axis(axis, x.rank)])
    return mil.real_div(x, mil.select(mil.equal(norm, 0), 1, norm))


@builder("MeanVarianceNormalization", since=9)
def mean_variance_normalization(mil: Mil, x: Var, *, axes: Sequence[int]) -> Var:
    reduced_axes = shape_ops.get_reduced_axes(x.rank, axes)
    centered = mil.sub(x, reduce_axes(mil, "mean", x, reduced_axes))
    deviation = mil.sqrt(reduce_axes(mil, "mean", mil.mul(centered, centered), reduced_axes))
    return mil.real_div(centered, mil.add(deviation, 1e-9))


@builder("LRN")
def lrn(mil: Mil, x: Var, *, size: int, alpha: float, beta: float, bias: float) -> Var:
    """Pool over channels, because MIL's local_response_norm does not specify the alignment of an even window."""
    planes = mil.reshape(x, (x.shape[0], 1, x.shape[1], -1))
    squares = mil.pad(mil.mul(planes, planes), [((size - 1) // 2, size // 2), (0, 0)])
    mean_square = mil.avg_pool(squares, kernel_sizes=[size, 1], strides=[1, 1], pad_type="valid")
    return mil.real_div(planes, mil.power(mil.add(mil.mul(mean_square, alpha), bias), beta))
