"""The three tree operators on random forests, against onnxruntime."""

from collections import defaultdict

import numpy as np
import pytest
from onnx import numpy_helper
from scipy.special import expit, softmax

import partita
from partita.ir.trees import MODES
from tests.support.ml import ML, assert_node_matches
from tests.support.nodes import assert_outputs_match, run_numpy

# Few distinct values, so that rows often equal a threshold.
X = np.random.default_rng(0).choice(np.float32([-1, 0, 1, 2, np.nan, -np.inf]), (60, 4))


def make_node_lists(prefix, targets, seed=0, low=-1.0, per_leaf=1):
    """Return five trees for the regressor or the classifier, with every mode and with gaps between ids."""
    rng, lists = np.random.default_rng(seed), defaultdict(list)

    def add_subtree(tree, node, height):
        is_leaf = height == 0 or rng.random() < 0.2
        for name, value in {
            "treeids": tree,
            "nodeids": node,
            "featureids": int(rng.integers(4)),
            "modes": "LEAF" if is_leaf else MODES[rng.integers(6)],
            "values": float(rng.integers(-1, 3)),
            "truenodeids": 0 if is_leaf else 2 * node + 1,
            "falsenodeids": 0 if is_leaf else 2 * node + 2,
            "missing_value_tracks_true": int(rng.integers(2)),
        }.items():
            lists[f"nodes_{name}"].append(value)
        if not is_leaf:
            add_subtree(tree, 2 * node + 1, height - 1)
            add_subtree(tree, 2 * node + 2, height - 1)
            return
        for target in rng.choice(targets, per_leaf, replace=False).tolist():
            vote = {"treeids": tree, "nodeids": node, "ids": target}
            for name, value in (vote | {"weights": rng.uniform(low, 0.2)}).items():
                lists[f"{prefix}_{name}"].append(value)

    for tree in range(5):
        add_subtree(tree, 0, 4)
    return {**lists, **ML}


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(("count", "per_leaf"), [(1, 1), (3, 3), (6, 1), (6, 2)])
def test_regressor(aggregate, count, per_leaf):
    node = make_node_lists("target", range(count), seed=count, per_leaf=per_leaf)
    base = [0.5] * count if per_leaf == count else None
    node |= {"aggregate_function": aggregate, "base_values": base}
    assert_node_matches("TreeEnsembleRegressor", X, n_targets=count, **node)


def test_target_without_votes_keeps_base_value():
    """onnxruntime returns zero instead."""
    node = make_node_lists("target", [0]) | {"n_targets": 2, "base_values": [1.0, 2.0]}
    assert (run_numpy("TreeEnsembleRegressor", X, **node)[0][:, 1] == 2).all()


def test_float64_thresholds_are_not_rounded():
    node = make_node_lists("target", [0]) | {"opset": 3, "n_targets": 1}
    thresholds = np.array(node.pop("nodes_values")) + 1e-12
    node["nodes_values_as_tensor"] = numpy_helper.from_array(thresholds)
    x = np.concatenate([X, X.astype(np.float64) + 2e-12])
    assert_node_matches("TreeEnsembleRegressor", x, **node)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("base", [None, [0.1, -0.2, 0.3, -0.1]])
def test_classifier(transform, base):
    node = make_node_lists("class", range(3), per_leaf=3) | {"classlabels_strings": list("dacb")}
    node |= {"post_transform": transform, "base_values": base, "outputs": 2}
    assert_node_matches("TreeEnsembleClassifier", X, **node)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("low", [0.0, -0.2])
@pytest.mark.parametrize(("column", "base"), [(0, None), (0, [0.1]), (0, [0.1, 0.1]), (1, None)])
def test_binary_classifier(transform, low, column, base):
    node = make_node_lists("class", [column], low=low) | {"classlabels_int64s": [5, 7]}
    node |= {"post_transform": transform, "base_values": base, "outputs": 2}
    assert_node_matches("TreeEnsembleClassifier", X, **node)


def test_two_scored_classes_are_ranked():
    """onnxruntime returns 0 or 1 here regardless of the labels, based only on the second score."""
    node = make_node_lists("class", [0, 1], low=0.0, per_leaf=2) | {"classlabels_int64s": [5, 7]}
    labels, scores = run_numpy("TreeEnsembleClassifier", X, outputs=2, **node)
    np.testing.assert_array_equal(labels, np.array([5, 7])[scores.argmax(axis=1)])
    assert set(labels) == {5, 7}


def make_branch_lists(dtype=np.float32, seed=0):
    """Return two full trees of seven branches for TreeEnsemble, with every mode in each."""
    rng = np.random.default_rng(seed)
    node = {
        "tree_roots": [0, 7],
        "n_targets": 3,
        "nodes_featureids": rng.integers(4, size=14).tolist(),
        "nodes_modes": np.uint8([*rng.permutation(7), *rng.permutation(7)]),
        "nodes_splits": rng.integers(-1, 3, 14).astype(dtype),
        "nodes_missing_value_tracks_true": rng.integers(2, size=14).tolist(),
        "membership_values": np.array([2, -1, np.nan, 0, np.nan], dtype),
        "nodes_truenodeids": [1, 3, 5, 0, 2, 4, 6, 8, 10, 12, 8, 10, 12, 14],
        "nodes_falsenodeids": [2, 4, 6, 1, 3, 5, 7, 9, 11, 13, 9, 11, 13, 15],
        "nodes_trueleafs": [0, 0, 0, 1, 1, 1, 1] * 2,
        "nodes_falseleafs": [0, 0, 0, 1, 1, 1, 1] * 2,
        "leaf_targetids": rng.integers(3, size=16).tolist(),
        "leaf_weights": rng.standard_normal(16).astype(dtype),
    }
    arrays = {name: item for name, item in node.items() if isinstance(item, np.ndarray)}
    return node | {k: numpy_helper.from_array(v) for k, v in arrays.items()} | ML | {"opset": 5}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("number", range(4))
def test_tree_ensemble(dtype, number):
    node = make_branch_lists(dtype, number) | {"aggregate_function": number}
    assert_node_matches("TreeEnsemble", X.astype(dtype), **node)


def test_post_transform_enumeration_follows_standard():
    """onnxruntime swaps these two."""
    raw, first, second = (
        run_numpy("TreeEnsemble", X, post_transform=number, **make_branch_lists()) for number in range(3)
    )
    assert_outputs_match(first, [softmax(raw[0], axis=1)])
    assert_outputs_match(second, [expit(raw[0])])


def test_scores_are_independent_of_batch_size():
    [few] = run_numpy("TreeEnsemble", X, **make_branch_lists())
    [many] = run_numpy("TreeEnsemble", np.tile(X, (700, 1)), **make_branch_lists())
    np.testing.assert_array_equal(many, np.tile(few, (700, 1)))
    assert run_numpy("TreeEnsemble", X[:0], **make_branch_lists())[0].shape == (0, 3)


OLD = "TreeEnsembleRegressor", make_node_lists("target", [0]) | {"n_targets": 1}
NEW = "TreeEnsemble", make_branch_lists()


@pytest.mark.parametrize(
    ("operator", "name", "first", "cause"),
    [
        (OLD, "nodes_truenodeids", [0], "has a cycle"),
        (OLD, "nodes_truenodeids", [999], "tree 0 has no node 999"),
        (OLD, "nodes_nodeids", [1], "tree 0 has node 1 twice"),
        (OLD, "nodes_featureids", [4], "read 5 features but rows have 4"),
        (OLD, "nodes_featureids", [-1], "feature -1 is out of range"),
        (OLD, "nodes_modes", ["BRANCH_ODD"], "'BRANCH_ODD' is unknown"),
        (OLD, "nodes_values", [], "nodes_values has .* entries"),
        (OLD, "target_ids", [1], "target 1 is out of range"),
        (NEW, "nodes_truenodeids", [0], "has a cycle"),
        (NEW, "nodes_falsenodeids", [14], "node 14 is out of range"),
        (NEW, "tree_roots", [-1], "root -1 is out of range"),
        (NEW, "leaf_targetids", [3], "target 3 is out of range"),
    ],
)
def test_malformed_trees(operator, name, first, cause):
    op_type, node = operator
    with pytest.raises(partita.PartitaError, match=f"{op_type}.*{cause}"):
        run_numpy(op_type, X, **node | {name: first + node[name][1:]})
