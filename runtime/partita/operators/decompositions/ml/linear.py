"""Linear models."""

from collections.abc import Sequence

import numpy as np

from partita.ir.graph import Value
from partita.operators.decompositions.builder import Builder
from partita.operators.decompositions.ml import common
from partita.operators.decompositions.ml.common import register_ml


def compute_linear_scores(
    g: Builder, x: Value, coefficients: Sequence[float], intercepts: Sequence[float], count: int
) -> Value:
    """Compute `count` scores for each row of `x`."""
    weights = common.read_matrix("coefficients", coefficients, count)
    common.check_features(x, "coefficients", weights.shape[1])
    if len(intercepts) not in (0, count):
        raise ValueError(f"intercepts has {len(intercepts)} values; expected 0 or {count}")
    bias = np.array(intercepts, np.float32) if intercepts else None
    return g.Gemm(common.to_rows(g, x), weights, bias, transB=1)


@register_ml("LinearRegressor")
def linear_regressor(
    g: Builder,
    x: Value,
    *,
    coefficients: Sequence[float],
    targets: int,
    post_transform: str,
    intercepts: Sequence[float] = (),
) -> Value:
    scores = compute_linear_scores(g, x, coefficients, intercepts, targets)
    return common.transform_targets(g, scores, targets, post_transform)


@register_ml("LinearClassifier")
def linear_classifier(
    g: Builder,
    x: Value,
    *,
    coefficients: Sequence[float],
    post_transform: str,
    multi_class: int,  # Describes the training method, and does not affect results.
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> tuple[Value, Value]:
    labels = common.read_labels(classlabels_ints, classlabels_strings)
    if len(labels) == 2 and len(intercepts) == 1:
        score = compute_linear_scores(g, x, coefficients, intercepts, 1)
        scores = common.expand_binary_scores(g, score, post_transform, is_margin=False)
        return common.select_binary_label(g, labels, score, 0), scores
    scores = compute_linear_scores(g, x, coefficients, intercepts, len(labels))
    return common.select_top_label(g, labels, scores), common.transform_scores(g, scores, post_transform)
