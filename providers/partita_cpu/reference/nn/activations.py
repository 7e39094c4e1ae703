"""Activation functions, the softmax family and Dropout."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from partita.operators.geometry import shape_ops
from partita.utils.locks import defer_fork
from partita_cpu.reference.precision import cast_array, compute_in_float32
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_broadcasts_to, check_shape, get_option, to_scalar


@register_kernel("Relu", since=6)
@compute_in_float32
def relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


@register_kernel("LeakyRelu", since=6)
@compute_in_float32
def leaky_relu(x: np.ndarray, *, alpha: float) -> np.ndarray:
    return np.where(x < 0, x * alpha, x)


@register_kernel("PRelu", since=7)
@compute_in_float32
def prelu(x: np.ndarray, slope: np.ndarray) -> np.ndarray:
    check_broadcasts_to("slope", slope, x.shape)
    return np.where(x < 0, x * slope, x)


@register_kernel("ThresholdedRelu", since=10)
@compute_in_float32
def thresholded_relu(x: np.ndarray, *, alpha: float) -> np.ndarray:
    return np.where(x > alpha, x, 0)


@register_kernel("Elu", since=6)
@compute_in_float32
def elu(x: np.ndarray, *, alpha: float) -> np.ndarray:
    return np.where(x < 0, alpha * np.expm1(x), x)


@register_kernel("Selu", since=6)
@compute_in_float32
def selu(x: np.ndarray, *, alpha: float, gamma: float) -> np.ndarray:
    return gamma * elu(x, alpha=alpha)


@register_kernel("Celu", since=12)
@compute_in_float32
def celu(x: np.ndarray, *, alpha: float) -> np.ndarray:
    if alpha == 0:
        raise ValueError(f"alpha is {alpha}; expected a nonzero value")
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@register_kernel("Sigmoid", since=6)
@compute_in_float32
def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


@register_kernel("HardSigmoid", since=6)
@compute_in_float32
def hard_sigmoid(x: np.ndarray, *, alpha: float, beta: float) -> np.ndarray:
    return np.clip(alpha * x + beta, 0, 1)


@register_kernel("Swish", since=24)
@compute_in_float32
def swish(x: np.ndarray, *, alpha: float) -> np.ndarray:
    return x * sigmoid(alpha * x)


@register_kernel("HardSwish", since=14)
@compute_in_float32
def hard_swish(x: np.ndarray) -> np.ndarray:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@register_kernel("Softplus")
@compute_in_float32
def softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@register_kernel("Softsign")
@compute_in_float32
def softsign(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.abs(x))


@register_kernel("Mish", since=18)
@compute_in_float32
def mish(x: np.ndarray) -> np.ndarray:
    return x * np.tanh(softplus(x))


@register_kernel("Gelu", since=20)
@compute_in_float32
def gelu(x: np.ndarray, *, approximate: str) -> np.ndarray:
    if get_option("approximate", approximate, {"none": False, "tanh": True}):
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    with defer_fork():
        from scipy import special

    return x * special.ndtr(x)


def _apply_gate(activated: np.ndarray, linear: np.ndarray) -> np.ndarray:
    check_shape("the second input", linear, *activated.shape)
    return activated * linear


@register_kernel("SwiGLU", since=28)
@compute_in_float32
def swiglu(gate: np.ndarray, linear: np.ndarray, *, alpha: float) -> np.ndarray:
    return _apply_gate(swish(gate, alpha=alpha), linear)


@register_kernel("GeGLU", since=29)
@compute_in_float32
def geglu(gate: np.ndarray, linear: np.ndarray, *, approximate: str) -> np.ndarray:
    return _apply_gate(gelu(gate, approximate=approximate), linear)


@register_kernel("Shrink", since=9)
@compute_in_float32
def shrink(x: np.ndarray, *, bias: float, lambd: float) -> np.ndarray:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


def _subtract_max(x: np.ndarray, axis: int) -> np.ndarray:
    """Subtract the maximum along `axis`, so that no exponential overflows."""
    return x - x.max(shape_ops.normalize_axis(axis, x.ndim), keepdims=True, initial=-np.inf)


@register_kernel("Softmax", since=13)
@compute_in_float32
def softmax(x: np.ndarray, *, axis: int) -> np.ndarray:
    weights = np.exp(_subtract_max(x, axis))
    weights /= weights.sum(axis, keepdims=True)
    return weights


@register_kernel("LogSoftmax", since=13)
@compute_in_float32
def log_softmax(x: np.ndarray, *, axis: int) -> np.ndarray:
    shifted = _subtract_max(x, axis)
    # Exclude one maximum's term of 1 from the sum, where it would absorb a tiny remainder.
    is_maximum = shifted == 0
    remainder = np.where(is_maximum, 0, np.exp(shifted)).sum(axis, keepdims=True)
    tie_count = is_maximum.sum(axis, x.dtype, keepdims=True) - 1
    return shifted - np.log1p(remainder + tie_count)


@register_kernel("Hardmax", since=13)
@compute_in_float32
def hardmax(x: np.ndarray, *, axis: int) -> np.ndarray:
    axis = shape_ops.normalize_axis(axis, x.ndim)
    result = np.zeros(x.shape, x.dtype)
    if x.size:
        np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
    return result


def _merge_trailing_axes(kernel: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Adapt a softmax-family kernel to opsets before 13, which treat all axes from `axis` as one."""

    def run_kernel(x: np.ndarray, *, axis: int) -> np.ndarray:
        matrix_shape: Any = shape_ops.flatten_shape(x.shape, shape_ops.normalize_axis(axis, x.ndim))
        return kernel(x.reshape(matrix_shape), axis=1).reshape(x.shape)

    return run_kernel


register_kernel("Softmax")(_merge_trailing_axes(softmax))
register_kernel("LogSoftmax")(_merge_trailing_axes(log_softmax))
register_kernel("Hardmax")(_merge_trailing_axes(hardmax))


@register_kernel("Dropout", since=7)
def dropout_with_numeric_mask(x: np.ndarray, *, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    return x, np.ones(x.shape, x.dtype)


@register_kernel("Dropout", since=10)
def dropout(
    x: np.ndarray,
    ratio: Any = None,
    training_mode: np.ndarray | None = None,
    *,
    seed: int | None = None,
    node_state: dict[str, Any],
) -> tuple[np.ndarray, np.ndarray]:
    if training_mode is None or not to_scalar("training_mode", training_mode):
        return x, np.ones(x.shape, bool)
    ratio = 0.5 if ratio is None else float(to_scalar("ratio", ratio))
    if not 0 <= ratio < 1:
        raise ValueError(f"ratio is {ratio}; expected a value in [0, 1)")
    # ONNX's node tests require this generator: they draw their masks from the Mersenne Twister.
    if not node_state:
        with defer_fork():
            from numpy.random import RandomState
        generator = RandomState(None if seed is None else seed % 2**32)
        node_state.setdefault("generator", generator)  # Threads may race here.
    mask = np.asarray(node_state["generator"].random_sample(x.shape) >= ratio)
    return cast_array(x.astype(np.float64) * mask / (1 - ratio), x.dtype), mask
