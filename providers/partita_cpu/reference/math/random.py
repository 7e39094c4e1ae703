"""Random operators. With a `seed`, a node draws the same stream in every session."""

from __future__ import annotations  # Evaluating np.random would import it, which slows start-up.

from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.utils.locks import defer_fork
from partita_cpu.reference.precision import cast_array, widen_array
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_at_least, check_rank

NodeState = dict[str, Any]

# Up to this many samples per row, one vectorized comparison is faster than a binary search per row.
_MAX_LINEAR_SEARCH_DRAWS = 8


def _get_generator(seed: float | None, node_state: NodeState) -> np.random.Generator:
    """Return the node's generator, whose state persists between runs."""
    if "generator" not in node_state:
        bits = None if seed is None else int(np.float64(seed).view(np.uint64))
        with defer_fork():
            from numpy.random import default_rng
        node_state.setdefault("generator", default_rng(bits))  # Threads may race here.
    return node_state["generator"]


def _get_float_dtype(dtype: int) -> np.dtype:
    if (result := dtypes.from_onnx(dtype)) not in dtypes.FLOATS:
        raise ValueError(f"dtype is {dtypes.get_name(result)}; expected a float type")
    return result


def _get_sample_dtype(dtype: np.dtype) -> Any:
    return np.float64 if dtype == dtypes.FLOAT64 else np.float32


@register_kernel("RandomNormal")
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int,
    mean: float,
    scale: float,
    seed: float | None = None,
    node_state: NodeState,
) -> np.ndarray:
    result_dtype = _get_float_dtype(dtype)
    samples = _get_generator(seed, node_state).standard_normal(shape, _get_sample_dtype(result_dtype))
    return cast_array(samples * scale + mean, result_dtype)


@register_kernel("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int,
    low: float,
    high: float,
    seed: float | None = None,
    node_state: NodeState,
) -> np.ndarray:
    result_dtype = _get_float_dtype(dtype)
    samples = _get_generator(seed, node_state).random(shape, _get_sample_dtype(result_dtype))
    values = cast_array(samples * (high - low) + low, result_dtype)
    # Rounding can produce `high`, which the interval excludes.
    below_high = np.nextafter(cast_array(high, result_dtype), cast_array(low, result_dtype))
    return np.minimum(values, below_high) if low < high else values


@register_kernel("RandomNormalLike")
def random_normal_like(
    x: np.ndarray,
    *,
    dtype: int = 0,
    mean: float,
    scale: float,
    seed: float | None = None,
    node_state: NodeState,
) -> np.ndarray:
    dtype = dtype or dtypes.to_onnx(x.dtype)
    return random_normal(shape=x.shape, dtype=dtype, mean=mean, scale=scale, seed=seed, node_state=node_state)


@register_kernel("RandomUniformLike")
def random_uniform_like(
    x: np.ndarray,
    *,
    dtype: int = 0,
    low: float,
    high: float,
    seed: float | None = None,
    node_state: NodeState,
) -> np.ndarray:
    dtype = dtype or dtypes.to_onnx(x.dtype)
    return random_uniform(shape=x.shape, dtype=dtype, low=low, high=high, seed=seed, node_state=node_state)


@register_kernel("Bernoulli", since=15)
def bernoulli(p: np.ndarray, *, dtype: int = 0, seed: float | None = None, node_state: NodeState) -> np.ndarray:
    is_one = _get_generator(seed, node_state).random(p.shape) < p.astype(np.float64)
    return cast_array(is_one, dtypes.from_onnx(dtype) if dtype else p.dtype)


@register_kernel("Multinomial", since=7)
def multinomial(
    logits: np.ndarray,
    *,
    dtype: int,
    sample_size: int,
    seed: float | None = None,
    node_state: NodeState,
) -> np.ndarray:
    """Sample class indices. As in onnxruntime, a class whose logit is not finite is never drawn."""
    if (result_dtype := dtypes.from_onnx(dtype)) not in (dtypes.INT32, dtypes.INT64):
        raise ValueError(f"dtype is {dtypes.get_name(result_dtype)}; expected int32 or int64")
    check_rank("the input", logits, 2)
    check_at_least("sample_size", sample_size, 1)
    if not (is_finite := np.isfinite(logits)).all():
        logits = np.where(is_finite, widen_array(logits), -np.inf)
    row_maxima = logits.max(axis=1, keepdims=True, initial=-np.inf)
    if not np.isfinite(row_maxima).all():
        raise ValueError(
            f"row {np.isfinite(row_maxima).argmin()} of the input has no finite logit; expected at least one"
        )
    cumulative_weights = logits.astype(np.float64)
    cumulative_weights -= row_maxima
    np.exp(cumulative_weights, out=cumulative_weights).cumsum(axis=1, out=cumulative_weights)
    samples = _get_generator(seed, node_state).random((len(logits), sample_size)) * cumulative_weights[:, -1:]
    return cast_array(_search_rows(cumulative_weights, samples), result_dtype)


def _search_rows(cumulative_weights: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Count, for each sample, the cumulative weights of its row that are less than or equal to it."""
    if samples.shape[1] <= _MAX_LINEAR_SEARCH_DRAWS and cumulative_weights.size:
        return (cumulative_weights[:, None] > samples[..., None]).argmax(axis=2)
    indices = [
        row.searchsorted(row_samples, "right") for row, row_samples in zip(cumulative_weights, samples, strict=True)
    ]
    return np.reshape(indices, samples.shape)
