"""Operators that were once experimental in the default domain, and were withdrawn or redefined."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from partita.ir.graph import Value
from partita.operators.decompositions.builder import Builder, decomposition

register_experimental = partial(decomposition, until=9, dtypes=("float32",))


@register_experimental("Affine")
def affine(g: Builder, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return g.Add(g.Mul(x, g.make_like(alpha, x)), g.make_like(beta, x))


@register_experimental("Scale")
def scale_(g: Builder, x: Value, *, scale: float = 1.0) -> Value:
    return g.Mul(x, g.make_like(scale, x))


@register_experimental("ScaledTanh")
def scaled_tanh(g: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return g.Mul(g.Tanh(g.Mul(x, g.make_like(beta, x))), g.make_like(alpha, x))


@register_experimental("ParametricSoftplus")
def parametric_softplus(g: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return g.Mul(g.Softplus(g.Mul(x, g.make_like(beta, x))), g.make_like(alpha, x))


@register_experimental("ThresholdedRelu")
def thresholded_relu(g: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return g.ThresholdedRelu(x, alpha=alpha)


@register_experimental("DynamicSlice", dtypes=("any",))
def dynamic_slice(g: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return g.Slice(x, starts, ends, axes)


@decomposition("MemcpyFromHost", "MemcpyToHost", dtypes=("any",))
def copy_between_devices(g: Builder, x: Value) -> Value:
    """Ignore the copies that onnxruntime saves in a model optimized for a GPU. The plan inserts its own transfers."""
    return g.Identity(x)


def _check_images(x: Value) -> None:
    if x.info.rank != 4:
        raise ValueError(f"the input must be NCHW, not of rank {x.info.rank}")


@register_experimental("ImageScaler")
def image_scaler(g: Builder, x: Value, *, bias: Sequence[float], scale: float = 1.0) -> Value:
    _check_images(x)
    if isinstance(channels := x.info.dims[1], int) and channels != len(bias):
        raise ValueError(f"bias has {len(bias)} values for {channels} channels")
    # Reshaping checks a channel count that is known only at run time.
    shape = g.Concat(g.Shape(x, start=1, end=2), [1, 1], axis=0)
    return g.Add(g.Mul(x, g.make_like(scale, x)), g.Reshape(g.make_like(bias, x), shape))


@register_experimental("Crop")
def crop(g: Builder, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    _check_images(x)
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ValueError(f"border is {list(border)} and scale is {list(scale)}; expected 4 and 2 nonnegative sizes")
    left, top, right, bottom = border
    # Unlike Slice, Pad and Gather reject indices outside the image.
    if not scale:
        return g.Pad(x, [0, 0, -top, -left, 0, 0, -bottom, -right])
    rows = g.Gather(x, top + np.arange(scale[0]), axis=2)
    return g.Gather(rows, left + np.arange(scale[1]), axis=3)


@register_experimental("MeanVarianceNormalization", until=8)
def mean_variance_normalization(
    g: Builder, x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    _check_images(x)
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    centred = g.Sub(x, g.ReduceMean(x, axes))
    if not normalize_variance:
        return centred
    return g.Div(centred, g.Sqrt(g.ReduceMean(g.Mul(centred, centred), axes)))
