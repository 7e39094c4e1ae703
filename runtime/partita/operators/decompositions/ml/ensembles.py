"""Tree ensembles: `partita.Forest` scores the rows, and standard operators postprocess the scores.

Where onnxruntime 1.32 contradicts the standard, the standard is followed: TreeEnsemble's SOFTMAX
and LOGISTIC are not swapped, a target that no leaf scores keeps its base value, and of two classes
that are both scored the higher is selected.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Value
from partita.ir.trees import Trees, build_forest, read_branch_lists, read_floats, read_node_lists
from partita.operators.decompositions.builder import Builder
from partita.operators.decompositions.ml import common
from partita.operators.decompositions.ml.common import register_ml

# In the order of TreeEnsemble's `aggregate_function` enumeration.
_AGGREGATE_FUNCTIONS = ("AVERAGE", "SUM", "MIN", "MAX")


def _score_rows(g: Builder, x: Value, trees: Trees, count: int, aggregate: str = "SUM", base: Any = ()) -> Value:
    """Return scores of shape [rows, count], in float64 if `x` or the thresholds may be float64."""
    is_wide = x.dtype is None or dtypes.FLOAT64 in (x.dtype, trees.branches.splits.dtype)
    dtype = dtypes.FLOAT64 if is_wide else dtypes.FLOAT32
    forest = build_forest(trees, count, "SUM" if aggregate == "AVERAGE" else aggregate, dtype)
    rows = common.to_rows(g, x, dtype)
    forest.check_width(rows.shape[1] if rows.shape else None)
    if len(base) not in (0, count):
        raise ValueError(f"base_values has {len(base)} values; expected 0 or {count}")
    scores = common.add_internal_op(g, "Forest", rows, forest=forest)
    if aggregate == "AVERAGE":
        scores = g.Div(scores, g.make_like(len(forest.roots), scores))
    return g.Add(scores, g.make_like(base, scores)) if len(base) else scores


@register_ml("TreeEnsemble", since=5)
def tree_ensemble(
    g: Builder, x: Value, *, n_targets: int, aggregate_function: int, post_transform: int, **nodes: Any
) -> Value:
    aggregate = _decode_enum("aggregate_function", aggregate_function, _AGGREGATE_FUNCTIONS)
    transform = _decode_enum("post_transform", post_transform, common.POST_TRANSFORMS)
    scores = _score_rows(g, x, read_branch_lists(**nodes), n_targets, aggregate)
    return g.cast_like(common.transform_targets(g, scores, n_targets, transform), x)


def _decode_enum(attribute: str, number: int, names: Sequence[str]) -> str:
    if number not in range(len(names)):
        raise ValueError(f"{attribute} {number} is unknown; expected 0 to {len(names) - 1}")
    return names[number]


@register_ml("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    g: Builder,
    x: Value,
    *,
    n_targets: int,
    aggregate_function: str,
    post_transform: str,
    target_treeids: Sequence[int],
    target_nodeids: Sequence[int],
    target_ids: Sequence[int],
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: np.ndarray | None = None,
    base_values: Sequence[float] = (),
    base_values_as_tensor: np.ndarray | None = None,
    **nodes: Any,
) -> Value:
    weights = read_floats(target_weights, target_weights_as_tensor)
    trees = read_node_lists(target_treeids, target_nodeids, target_ids, weights, **nodes)
    base = read_floats(base_values, base_values_as_tensor)
    scores = _score_rows(g, x, trees, n_targets, aggregate_function, base)
    return g.cast_to(common.transform_targets(g, scores, n_targets, post_transform), dtypes.FLOAT32)


@register_ml("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    g: Builder,
    x: Value,
    *,
    post_transform: str,
    class_treeids: Sequence[int],
    class_nodeids: Sequence[int],
    class_ids: Sequence[int],
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: np.ndarray | None = None,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    base_values: Sequence[float] = (),
    base_values_as_tensor: np.ndarray | None = None,
    **nodes: Any,
) -> tuple[Value, Value]:
    labels = common.read_labels(classlabels_int64s, classlabels_strings)
    weights = read_floats(class_weights, class_weights_as_tensor)
    trees = read_node_lists(class_treeids, class_nodeids, class_ids, weights, **nodes)
    base = read_floats(base_values, base_values_as_tensor)
    if len(labels) == 2 and set(class_ids) in ({0}, {1}):
        label, scores = _classify_single_score(g, x, trees, labels, base, class_ids[0], post_transform)
    else:
        if len(labels) == 2 and len(base) == 1:
            base = np.append(base, 0)
        scores = ranked = _score_rows(g, x, trees, len(labels), base=base)
        is_scored = np.isin(np.arange(len(labels)), trees.votes.targets)
        if not len(base) and not is_scored.all():  # Never select a class that no leaf scores.
            ranked = g.Where(is_scored, scores, g.make_like(-np.inf, scores))
        label = common.select_top_label(g, labels, ranked)
        scores = common.transform_scores(g, scores, post_transform)
    return label, g.cast_to(scores, dtypes.FLOAT32)


def _classify_single_score(
    g: Builder, x: Value, trees: Trees, labels: np.ndarray, base: np.ndarray, column: int, post_transform: str
) -> tuple[Value, Value]:
    """Classify into two classes when all leaves score one `column`, by onnxruntime's conventions.

    For either column, the score is that of the second class. It is a margin if any weight is negative, and otherwise a
    probability. Converters use column 0 and at most one base value.
    """
    if len(base) > 2:
        raise ValueError(f"base_values has {len(base)} values; expected at most 2")
    votes = trees.votes._replace(targets=np.zeros_like(trees.votes.targets))
    score = _score_rows(g, x, trees._replace(votes=votes), 1, base=base[column : column + 1])
    is_margin = bool((votes.weights < 0).any())
    label = common.select_binary_label(g, labels, score, 0 if is_margin else 0.5)
    if column == 0 and len(base) < 2:
        return label, common.expand_binary_scores(g, score, post_transform, is_margin)
    return label, common.transform_scores(g, g.Pad(score, [0, column, 0, 1 - column]), post_transform)
