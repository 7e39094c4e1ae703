"""Input conversion, score transforms and label selection for the ai.onnx.ml decompositions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import may_equal
from partita.ir.graph import Value
from partita.operators.decompositions.builder import Builder, decomposition

register_ml = partial(decomposition, domain="ai.onnx.ml")

# In the order of TreeEnsemble's `post_transform` enumeration.
POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def add_internal_op(g: Builder, op_type: str, x: Value, **attributes: Any) -> Value:
    """Add an operator of the `partita` domain."""
    return getattr(g, op_type)(x, domain="partita", opset=1, **attributes)


def to_rows(g: Builder, x: Value, dtype: np.dtype = dtypes.FLOAT32) -> Value:
    """Convert `x` to a matrix of `dtype`. A vector becomes one row."""
    if x.shape is not None and len(x.shape) not in (1, 2):
        raise ValueError(f"the input must have rank 1 or 2, not {len(x.shape)}")
    return g.cast_to(x if x.shape and len(x.shape) == 2 else g.Flatten(x, axis=-1), dtype)


def check_features(x: Value, name: str, count: int) -> None:
    if x.shape and not may_equal(x.shape[-1], count):
        raise ValueError(f"the input has {x.shape[-1]} features but {name} is for {count}")


def read_matrix(name: str, values: Sequence[float], row_count: int) -> np.ndarray:
    if row_count < 1 or not values or len(values) % row_count:
        raise ValueError(f"{name} has {len(values)} values; expected a positive multiple of the row count {row_count}")
    return np.array(values, np.float32).reshape(row_count, -1)


def read_labels(integers: Sequence[int], strings: Sequence[str], name: str = "labels") -> np.ndarray:
    if bool(integers) == bool(strings):
        raise ValueError(f"the {name} must be given once, not as {len(integers)} integers and {len(strings)} strings")
    return np.array(integers, np.int64) if integers else np.array(strings, object)


def select_top_label(g: Builder, labels: np.ndarray, scores: Value) -> Value:
    return g.Gather(labels, g.ArgMax(scores, axis=1, keepdims=0))


def select_binary_label(g: Builder, labels: np.ndarray, score: Value, threshold: float) -> Value:
    """Select the second label where `score` exceeds `threshold`, and otherwise the first."""
    is_second = g.Greater(g.Squeeze(score, [1]), g.make_like(threshold, score))
    return g.Gather(labels, g.cast_to(is_second, dtypes.INT64))


def check_post_transform(name: Any) -> None:
    if name not in POST_TRANSFORMS:
        raise ValueError(f"post_transform {name!r} is not one of {', '.join(POST_TRANSFORMS)}")


def transform_scores(g: Builder, scores: Value, post_transform: str) -> Value:
    check_post_transform(post_transform)
    match post_transform:
        case "LOGISTIC":
            return g.Sigmoid(scores)
        case "SOFTMAX":
            return g.Softmax(scores, axis=1)
        case "SOFTMAX_ZERO":
            is_zero = g.LessOrEqual(g.Abs(scores), g.make_like(1e-7, scores))
            return g.Softmax(g.Where(is_zero, g.make_like(-np.inf, scores), scores), axis=1)
        case "PROBIT":
            return _compute_probit(g, scores)
    return scores


def transform_targets(g: Builder, scores: Value, count: int, post_transform: str) -> Value:
    """Apply `post_transform`. As in onnxruntime, a regressor with one target applies only PROBIT."""
    check_post_transform(post_transform)
    is_ignored = count == 1 and post_transform != "PROBIT"
    return scores if is_ignored else transform_scores(g, scores, post_transform)


def expand_binary_scores(g: Builder, score: Value, post_transform: str, is_margin: bool) -> Value:
    """Derive both classes' scores from the second's, by negating a margin or complementing a probability.

    As in onnxruntime, SOFTMAX and SOFTMAX_ZERO are not applied.
    """
    is_margin = post_transform == "LOGISTIC" or (is_margin and post_transform != "PROBIT")
    other = g.Neg(score) if is_margin else g.Sub(g.make_like(1, score), score)
    scores = g.Concat(other, score, axis=1)
    is_ignored = post_transform in ("SOFTMAX", "SOFTMAX_ZERO")
    return scores if is_ignored else transform_scores(g, scores, post_transform)


def _compute_probit(g: Builder, p: Value) -> Value:
    """Use Winitzki's approximation of the inverse error function, as onnxruntime does."""
    a, one = 0.147, g.make_like(1, p)
    x = g.Sub(g.Add(p, p), one)
    log = g.Log(g.Mul(g.Sub(one, x), g.Add(one, x)))
    middle = g.Add(g.make_like(2 / (math.pi * a), p), g.Mul(log, g.make_like(0.5, p)))
    square = g.Sub(g.Sqrt(g.Sub(g.Mul(middle, middle), g.Div(log, g.make_like(a, p)))), middle)
    return g.Mul(g.Sign(x), g.Sqrt(g.Add(square, square)))
