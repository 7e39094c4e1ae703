"""Support vector machines, laid out as libsvm stores them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Value
from partita.operators.decompositions.builder import Builder
from partita.operators.decompositions.ml import common
from partita.operators.decompositions.ml.common import register_ml
from partita.operators.decompositions.ml.linear import compute_linear_scores


def _compute_decisions(
    g: Builder,
    x: Value,
    weights: np.ndarray,
    rho: Sequence[float],
    *,
    kernel_type: str,
    kernel_params: Sequence[float] = (0, 0, 0),
    support_vectors: Sequence[float] = (),
) -> Value:
    """Compute kernel(x, support_vectors) @ weights + rho, where `weights` has shape [vectors, decisions].

    This uses float64, because both the squared distances and the weighted sum suffer from cancellation.
    """
    vectors = common.read_matrix("support_vectors", support_vectors, len(weights)).astype(np.float64)
    common.check_features(x, "support_vectors", vectors.shape[1])
    if len(kernel_params) != 3:
        raise ValueError(f"kernel_params is {list(kernel_params)}; expected [gamma, coef0, degree]")
    if len(rho) != weights.shape[1]:
        raise ValueError(f"rho has {len(rho)} values for {weights.shape[1]} decisions")
    gamma, coef0, degree = map(float, kernel_params)
    rows = common.to_rows(g, x, dtypes.FLOAT64)
    dots = g.MatMul(rows, vectors.T.copy())
    match kernel_type:
        case "LINEAR":
            kernel_values = dots
        case "POLY":
            kernel_values = g.Pow(g.Add(g.Mul(dots, gamma), coef0), degree)
        case "SIGMOID":
            kernel_values = g.Tanh(g.Add(g.Mul(dots, gamma), coef0))
        case "RBF":
            squares = g.Add(g.ReduceSumSquare(rows, [1]), np.square(vectors).sum(axis=1))
            kernel_values = g.Exp(g.Mul(g.Sub(g.Add(dots, dots), squares), gamma))
        case _:
            raise ValueError(f"kernel_type {kernel_type!r} is not LINEAR, POLY, RBF or SIGMOID")
    sums = g.Gemm(kernel_values, weights.astype(np.float64), np.array(rho, np.float64))
    return g.cast_to(sums, dtypes.FLOAT32)


@register_ml("SVMRegressor")
def svm_regressor(
    g: Builder,
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    n_supports: int,
    one_class: int,
    post_transform: str,
    **kernel: Any,
) -> Value:
    common.check_post_transform(post_transform)  # onnxruntime applies none.
    if not n_supports:
        score = compute_linear_scores(g, x, coefficients, rho, 1)
    elif len(coefficients) == n_supports:
        score = _compute_decisions(g, x, np.array(coefficients)[:, None], rho, **kernel)
    else:
        raise ValueError(f"coefficients has {len(coefficients)} values; expected n_supports = {n_supports}")
    if one_class:
        return g.Where(g.Greater(score, np.float32(0)), np.float32(1), np.float32(-1))
    return score


def _build_pair_weights(coefficients: Sequence[float], vectors_per_class: Sequence[int]) -> np.ndarray:
    """Return weights of shape [vectors, class pairs]. A vector has one coefficient per class other than its own."""
    count = len(vectors_per_class)
    owners = np.repeat(np.arange(count), vectors_per_class)[:, None]
    if count < 2 or len(coefficients) != (count - 1) * len(owners):
        raise ValueError(
            f"coefficients has {len(coefficients)} values for {len(owners)} vectors and {count} classes;"
            " expected vectors * (classes - 1) values and at least 2 classes"
        )
    dual_coefficients = np.reshape(coefficients, (count - 1, -1)).T
    first, second = np.triu_indices(count, 1)
    return (owners == first) * dual_coefficients[:, second - 1] + (owners == second) * dual_coefficients[:, first]


def _count_votes(g: Builder, decisions: Value, class_count: int) -> Value:
    """Count a positive decision as a vote for the first class of its pair, and any other for the second."""
    first, second = np.eye(class_count, dtype=np.float32)[np.stack(np.triu_indices(class_count, 1))]
    wins = g.cast_to(g.Greater(decisions, np.float32(0)), dtypes.FLOAT32)
    return g.Gemm(wins, first - second, second.sum(axis=0))


@register_ml("SVMClassifier")
def svm_classifier(
    g: Builder,
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    post_transform: str,
    vectors_per_class: Sequence[int] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    **kernel: Any,
) -> tuple[Value, Value]:
    labels = common.read_labels(classlabels_ints, classlabels_strings)
    if not any(vectors_per_class):
        label, scores = _classify_with_linear_svm(g, x, labels, coefficients, rho)
        return label, common.transform_scores(g, scores, post_transform)
    if len(vectors_per_class) != len(labels):
        raise ValueError(f"vectors_per_class has {len(vectors_per_class)} values; expected {len(labels)}")
    scores = _compute_decisions(g, x, _build_pair_weights(coefficients, vectors_per_class), rho, **kernel)
    label = common.select_top_label(g, labels, _count_votes(g, scores, len(labels)))
    if prob_a or prob_b:
        if not len(prob_a) == len(prob_b) == len(rho):
            raise ValueError(f"prob_a has {len(prob_a)} values and prob_b has {len(prob_b)}; expected {len(rho)} each")
        logits = g.Add(g.Mul(scores, g.make_like(prob_a, scores)), g.make_like(prob_b, scores))
        pair_probabilities = g.Sigmoid(g.Neg(logits))
        scores = common.add_internal_op(g, "CouplePairs", pair_probabilities, classes=len(labels))
    elif len(labels) == 2:
        return label, common.expand_binary_scores(g, scores, post_transform, post_transform == "NONE")
    return label, common.transform_scores(g, scores, post_transform)


def _classify_with_linear_svm(
    g: Builder, x: Value, labels: np.ndarray, coefficients: Sequence[float], rho: Sequence[float]
) -> tuple[Value, Value]:
    """Classify without support vectors: each class has its own weights, and `rho[0]` is the shared intercept."""
    scores = compute_linear_scores(g, x, coefficients, [*rho[:1]] * len(labels), len(labels))
    class_index = g.ArgMax(scores, axis=1, keepdims=0)
    if len(labels) == 2:  # onnxruntime picks the second class if either score is high.
        top = g.ReduceMax(scores, [1], keepdims=0)
        if min(coefficients) >= 0:
            class_index = g.Where(g.GreaterOrEqual(top, np.float32(0.5)), 1, class_index)
        else:
            class_index = g.Where(g.Greater(top, np.float32(0)), 1, class_index)
    return g.Gather(labels, class_index), scores
