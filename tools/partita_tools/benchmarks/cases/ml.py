"""The operators of ai.onnx.ml."""

from typing import Any

import numpy as np
from onnx import numpy_helper

from partita_tools.benchmarks.cases.registry import (
    Case,
    Size,
    add_case,
    draw_integers,
    draw_normal,
    draw_words,
    make_constant,
)

_FEATURE_COUNT = 32
_TREE_DEPTH = 5
_CLASSES = [0, 1, 2]
_VOCABULARY = [f"word{number}" for number in range(100)]


def _draw_features(s: Size) -> np.ndarray:
    return draw_normal(s.rows * 4, _FEATURE_COUNT)


def _draw_floats(count: int, seed: int = 1) -> list[float]:
    return draw_normal(count, seed=seed).tolist()


add_case("Binarizer Normalizer", lambda s: Case(_draw_features(s)))
add_case(
    "Scaler",
    lambda s: Case(_draw_features(s), offset=_draw_floats(_FEATURE_COUNT), scale=_draw_floats(_FEATURE_COUNT, 2)),
)
add_case("Imputer", lambda s: Case(_draw_features(s).round(), imputed_value_floats=[9.0], replaced_value_float=1.0))
add_case("ArrayFeatureExtractor", lambda s: Case(_draw_features(s), make_constant(range(0, _FEATURE_COUNT, 2))))
add_case(
    "FeatureVectorizer", lambda s: Case(_draw_features(s), _draw_features(s), inputdimensions=[_FEATURE_COUNT] * 2)
)
add_case("OneHotEncoder", lambda s: Case(draw_words(s.rows * 4), cats_strings=_VOCABULARY))
add_case("LabelEncoder", lambda s: Case(draw_words(s.rows * 4), keys_strings=_VOCABULARY, values_int64s=range(100)))
add_case("CategoryMapper", lambda s: Case(draw_words(s.rows * 4), cats_strings=_VOCABULARY, cats_int64s=range(100)))
add_case("ZipMap", lambda s: Case(draw_normal(s.rows, len(_CLASSES)), classlabels_int64s=_CLASSES))
add_case("CastMap", lambda s: Case(dict(enumerate(_draw_floats(s.columns)))))
add_case("DictVectorizer", lambda s: Case(dict(enumerate(_draw_floats(s.columns))), int64_vocabulary=range(s.columns)))

add_case(
    "LinearRegressor", lambda s: Case(_draw_features(s), coefficients=_draw_floats(_FEATURE_COUNT), intercepts=[1.0])
)
add_case(
    "LinearClassifier",
    lambda s: Case(
        _draw_features(s),
        coefficients=_draw_floats(3 * _FEATURE_COUNT),
        intercepts=_draw_floats(3),
        classlabels_ints=_CLASSES,
        outputs=2,
    ),
)


def _create_svm_attributes(count: int, **attributes: Any) -> dict[str, Any]:
    vectors = _draw_floats(count * _FEATURE_COUNT)
    kernel = {"kernel_type": "RBF", "kernel_params": [1 / _FEATURE_COUNT, 0.0, 3.0]}
    return {"support_vectors": vectors, **kernel, **attributes}


add_case(
    "SVMRegressor",
    lambda s: Case(
        _draw_features(s),
        **_create_svm_attributes(s.channels, n_supports=s.channels),
        coefficients=_draw_floats(s.channels),
        rho=[0.5],
    ),
)
add_case(
    "SVMClassifier",
    lambda s: Case(
        _draw_features(s),
        **_create_svm_attributes(3 * s.channels, vectors_per_class=[s.channels] * 3),
        coefficients=_draw_floats(6 * s.channels),
        rho=_draw_floats(3),
        classlabels_ints=_CLASSES,
        outputs=2,
    ),
)


def _create_forest_attributes(trees: int, prefix: str, targets: int) -> dict[str, Any]:
    """Create complete trees with heap numbering. `prefix` is that of the leaf attributes' names."""
    tree, node = np.indices((trees, 2 ** (_TREE_DEPTH + 1) - 1)).reshape(2, -1)
    is_leaf = node >= 2**_TREE_DEPTH - 1
    arrays = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": draw_integers(_FEATURE_COUNT, node.size),
        "nodes_values": draw_normal(node.size),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * node + 2),
        f"{prefix}_treeids": tree[is_leaf],
        f"{prefix}_nodeids": node[is_leaf],
        f"{prefix}_ids": tree[is_leaf] % targets,
        f"{prefix}_weights": draw_normal(trees * 2**_TREE_DEPTH),
    }
    return {name: array.tolist() for name, array in arrays.items()}


def _create_tree_ensemble_case(s: Size) -> Case:
    """Create the same trees for TreeEnsemble, which numbers branches and leaves separately."""
    branches, leaves = 2**_TREE_DEPTH - 1, 2**_TREE_DEPTH
    tree, node = np.indices((s.channels, branches)).reshape(2, -1)
    children: dict[str, Any] = {}
    for side, child in ("true", 2 * node + 1), ("false", 2 * node + 2):
        is_leaf = child >= branches
        ids = np.where(is_leaf, tree * leaves + child - branches, tree * branches + child)
        children[f"nodes_{side}nodeids"] = ids.tolist()
        children[f"nodes_{side}leafs"] = is_leaf.astype(int).tolist()
    return Case(
        _draw_features(s),
        opset=5,
        n_targets=1,
        tree_roots=range(0, node.size, branches),
        nodes_modes=numpy_helper.from_array(np.zeros(node.size, np.uint8)),
        nodes_featureids=draw_integers(_FEATURE_COUNT, node.size).tolist(),
        nodes_splits=numpy_helper.from_array(draw_normal(node.size)),
        leaf_targetids=[0] * (s.channels * leaves),
        leaf_weights=numpy_helper.from_array(draw_normal(s.channels * leaves)),
        **children,
    )


add_case("TreeEnsemble", _create_tree_ensemble_case)
add_case(
    "TreeEnsembleRegressor",
    lambda s: Case(_draw_features(s), n_targets=1, **_create_forest_attributes(s.channels, "target", 1)),
)
add_case(
    "TreeEnsembleClassifier",
    lambda s: Case(
        _draw_features(s), classlabels_int64s=_CLASSES, outputs=2, **_create_forest_attributes(s.channels, "class", 3)
    ),
)
