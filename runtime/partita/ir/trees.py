"""Decision forests: the attributes of ONNX's three tree operators, parsed into one validated form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# In the order of TreeEnsemble's `nodes_modes` enumeration.
MODES = tuple(f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER = range(len(MODES))
_LEAF = len(MODES)

# For each aggregate: the function that combines two scores, and its identity value.
AGGREGATES: dict[str, tuple[np.ufunc, float]] = {
    "SUM": (np.add, 0.0),
    "MIN": (np.minimum, np.inf),
    "MAX": (np.maximum, -np.inf),
}


@dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """Trees with every index in range and no cycle. Trees may share branches and leaves.

    A node reference is a branch index, or `~n` for leaf n. With x the value of its feature, a branch selects its first
    child if x <= its threshold, if x is among its members, or if x is NaN and `nan_goes_first`. A leaf has weights for
    a run of adjacent targets. All runs have the same length, and are padded with the aggregate's identity value. A
    target whose aggregate is still the identity value has a score of zero.
    """

    roots: np.ndarray  # int32 [trees]: node references.
    children: np.ndarray  # int32 [branches, 2]: node references.
    features: np.ndarray  # int32 [branches]
    thresholds: np.ndarray  # [branches]; NaN for a branch that has members instead.
    nan_goes_first: np.ndarray  # bool [branches]
    member_branches: np.ndarray  # int32 [members], ascending: the branch of each member.
    member_values: np.ndarray  # [members]
    leaf_targets: np.ndarray  # int32 [leaves]: the first target of each run.
    leaf_weights: np.ndarray  # [leaves, run length]
    aggregate: str  # A key of AGGREGATES.
    target_count: int
    feature_count: int  # The minimum row width.
    max_depth: int  # The maximum number of branches on a path.

    @property
    def dtype(self) -> np.dtype:
        """The dtype of rows, thresholds, weights and scores: float32 or float64."""
        return self.thresholds.dtype

    def check_width(self, width: Any) -> None:
        if isinstance(width, int) and width < self.feature_count:
            raise ValueError(f"the trees read {self.feature_count} features but rows have {width}")


class Branches(NamedTuple):
    """Branches in ONNX's representation. The first child is selected if the comparison is true."""

    children: np.ndarray
    features: np.ndarray
    modes: np.ndarray
    splits: np.ndarray
    missing_is_true: np.ndarray
    membership: np.ndarray  # The sets of the BRANCH_MEMBER branches, each terminated by NaN.


class Votes(NamedTuple):
    """(leaf, target, weight) triples, as parallel arrays."""

    leaf_count: int
    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class Trees(NamedTuple):
    roots: np.ndarray
    branches: Branches
    votes: Votes


def read_node_lists(
    vote_trees: Sequence[int],
    vote_nodes: Sequence[int],
    vote_targets: Sequence[int],
    vote_weights: Any,
    *,
    nodes_treeids: Sequence[int],
    nodes_nodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Sequence[str],
    nodes_truenodeids: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_values: Sequence[float] = (),
    nodes_values_as_tensor: np.ndarray | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Any = None,
    nodes_hitrates_as_tensor: Any = None,
) -> Trees:
    """Parse the attributes of TreeEnsembleRegressor or TreeEnsembleClassifier, which reference nodes by ID."""
    mode_by_name = {name: code for code, name in enumerate(MODES[:_MEMBER])} | {"LEAF": _LEAF}
    if unknown_modes := set(nodes_modes) - mode_by_name.keys():
        raise ValueError(f"nodes_modes entry {min(unknown_modes)!r} is unknown; expected one of {list(mode_by_name)}")
    trees, ids, features, modes, true_ids, false_ids, splits, missing = _read_columns(
        nodes_treeids=nodes_treeids,
        nodes_nodeids=nodes_nodeids,
        nodes_featureids=nodes_featureids,
        nodes_modes=[mode_by_name[name] for name in nodes_modes],
        nodes_truenodeids=nodes_truenodeids,
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_values=read_floats(nodes_values, nodes_values_as_tensor),
        nodes_missing_value_tracks_true=nodes_missing_value_tracks_true or [0] * len(nodes_modes),
    )
    voting_trees, voting_ids, targets, weights = _read_columns(
        treeids=vote_trees, nodeids=vote_nodes, ids=vote_targets, weights=vote_weights
    )
    index, is_leaf = _NodeIndex(trees, ids), modes == _LEAF
    branch_indices = np.flatnonzero(~is_leaf)
    references = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    children = np.stack(
        [index.find_indices(trees[branch_indices], to[branch_indices]) for to in (true_ids, false_ids)], 1
    )

    # A root is its tree's first node without a parent; a tree that has none has a cycle.
    parentless = np.flatnonzero(np.bincount(children.ravel(), minlength=len(ids)) == 0)
    roots = parentless[np.sort(np.unique(trees[parentless], return_index=True)[1])]

    vote_references = references[index.find_indices(voting_trees, voting_ids)]
    is_leaf_vote = vote_references < 0  # Old converters assign weights to branches too.
    tests = features[branch_indices], modes[branch_indices], splits[branch_indices], missing[branch_indices]
    return Trees(
        references[roots],
        Branches(references[children], *tests, membership=np.empty(0)),
        Votes(int(is_leaf.sum()), ~vote_references[is_leaf_vote], targets[is_leaf_vote], weights[is_leaf_vote]),
    )


def read_branch_lists(
    *,
    tree_roots: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: np.ndarray,
    membership_values: Any = (),
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Any = None,
) -> Trees:
    """Parse the attributes of TreeEnsemble, which references branches and leaves by index."""
    features, modes, splits, missing, *sides = _read_columns(
        nodes_featureids=nodes_featureids,
        nodes_modes=nodes_modes,
        nodes_splits=nodes_splits,
        nodes_missing_value_tracks_true=nodes_missing_value_tracks_true or [0] * len(nodes_modes),
        nodes_truenodeids=nodes_truenodeids,
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_trueleafs=nodes_trueleafs,
        nodes_falseleafs=nodes_falseleafs,
    )
    targets, weights = _read_columns(leaf_targetids=leaf_targetids, leaf_weights=leaf_weights)
    children, is_leaf = np.stack(sides[:2], 1), np.stack(sides[2:], 1) != 0
    roots = np.array(tree_roots, np.int64)
    _check_range("node mode", modes, len(MODES))
    _check_range("root", roots, len(modes))
    _check_range("node", children[~is_leaf], len(modes))
    _check_range("leaf", children[is_leaf], len(weights))
    child_references = np.where(is_leaf, ~children, children)
    return Trees(
        roots,
        Branches(child_references, features, modes, splits, missing, np.ravel(membership_values)),
        Votes(len(weights), np.arange(len(weights)), targets, weights),
    )


def read_floats(values: Sequence[float], tensor: np.ndarray | None) -> np.ndarray:
    """Read an attribute that is stored as a list of float32, or as a tensor if it needs float64."""
    return np.array(values, np.float32) if tensor is None else tensor.ravel()


def build_forest(trees: Trees, target_count: int, aggregate: str, dtype: np.dtype) -> Forest:
    if aggregate not in AGGREGATES:
        raise ValueError(f"aggregate_function {aggregate!r} is unknown; expected one of {['AVERAGE', *AGGREGATES]}")
    if target_count < 1:
        raise ValueError(f"n_targets is {target_count}; expected at least 1")
    branches = trees.branches
    max_depth = _compute_max_depth(branches.children)
    if not len(trees.roots):
        raise ValueError("the ensemble has 0 tree roots; expected at least 1")
    _check_range("feature", branches.features, np.iinfo(np.int32).max)
    _check_range("target", trees.votes.targets, target_count)

    # Reduce seven modes to two: >=, > and != are <, <= and == with their children swapped.
    modes, splits = branches.modes, branches.splits.astype(dtype)
    is_swapped = np.isin(modes, (_GTE, _GT, _NEQ))
    next_lower = np.where(splits == -np.inf, np.nan, np.nextafter(splits, -np.inf))
    thresholds = np.where(np.isin(modes, (_LT, _GTE)), next_lower, splits)
    thresholds[is_swapped & np.isnan(splits)] = np.inf  # A comparison with NaN is false for every number.
    thresholds[modes >= _EQ] = np.nan
    nan_passes = (branches.missing_is_true != 0) | (modes == _NEQ)
    member_branches, member_values = _collect_members(branches)
    leaf_targets, leaf_weights = _build_leaf_runs(trees.votes, target_count, aggregate, dtype)
    return Forest(
        roots=trees.roots.astype(np.int32),
        children=np.where(is_swapped[:, None], branches.children[:, ::-1], branches.children).astype("i4"),
        features=branches.features.astype(np.int32),
        thresholds=thresholds,
        nan_goes_first=nan_passes ^ is_swapped,
        member_branches=member_branches.astype(np.int32),
        member_values=member_values.astype(dtype),
        leaf_targets=leaf_targets.astype(np.int32),
        leaf_weights=leaf_weights,
        aggregate=aggregate,
        target_count=target_count,
        feature_count=int(branches.features.max(initial=-1)) + 1,
        max_depth=max_depth,
    )


class _NodeIndex:
    """Maps (tree ID, node ID) pairs to indices in the node lists."""

    def __init__(self, trees: np.ndarray, ids: np.ndarray) -> None:
        if not len(ids):
            raise ValueError("nodes_nodeids has 0 entries; expected at least 1")
        keys = self._make_keys(trees, ids)
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]
        if len(duplicates := self._order[1:][np.diff(self._keys) == 0]):
            raise ValueError(f"tree {trees[duplicates[0]]} has node {ids[duplicates[0]]} twice")

    @staticmethod
    def _make_keys(trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        _check_range("tree", trees, 1 << 31)
        _check_range("node", ids, 1 << 31)
        return trees.astype(np.int64) << 32 | ids.astype(np.int64)

    def find_indices(self, trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        keys = self._make_keys(trees, ids)
        indices = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        if len(missing := np.flatnonzero(self._keys[indices] != keys)):
            raise ValueError(f"tree {trees[missing[0]]} has no node {ids[missing[0]]}")
        return self._order[indices]


def _read_columns(**columns: Any) -> list[np.ndarray]:
    arrays = {name: np.ravel(column) for name, column in columns.items()}
    first, count = next((name, len(array)) for name, array in arrays.items())
    for name, array in arrays.items():
        if len(array) != count:
            raise ValueError(f"{name} has {len(array)} entries but {first} has {count}")
    return [array if count else array.astype(np.int64) for array in arrays.values()]


def _check_range(name: str, numbers: np.ndarray, limit: int) -> None:
    if len(invalid := numbers[(numbers < 0) | (numbers >= limit)]):
        raise ValueError(f"{name} {invalid[0]} is out of range [0, {limit})")


def _compute_max_depth(child_references: np.ndarray) -> int:
    """Return the length of the longest path, by a topological sort in levels (Kahn's algorithm)."""
    parents = np.bincount(child_references[child_references >= 0], minlength=len(child_references))
    level, max_depth = np.flatnonzero(parents == 0), 0
    while len(level):
        children = child_references[level].ravel()
        children = children[children >= 0]
        np.subtract.at(parents, children, 1)
        level, max_depth = np.unique(children[parents[children] == 0]), max_depth + 1
    if parents.any():
        raise ValueError(f"a tree has a cycle at or above branch {np.flatnonzero(parents)[0]}")
    return max_depth


def _collect_members(branches: Branches) -> tuple[np.ndarray, np.ndarray]:
    """Return (branch indices, member values). An equality test is a set with one member."""
    set_branches = np.flatnonzero(branches.modes == _MEMBER)
    equality_branches = np.flatnonzero(np.isin(branches.modes, (_EQ, _NEQ)))
    is_end = np.isnan(branches.membership)
    set_count = is_end.sum() + (len(is_end) > 0 and not is_end[-1])
    if set_count != len(set_branches):
        raise ValueError(f"membership_values has {set_count} sets for {len(set_branches)} nodes")
    owners = np.concatenate([set_branches[np.cumsum(is_end)[~is_end]], equality_branches])
    values = np.concatenate([branches.membership[~is_end], branches.splits[equality_branches]])
    order = np.argsort(owners, kind="stable")
    return owners[order], values[order]


def _build_leaf_runs(votes: Votes, target_count: int, aggregate: str, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return (first targets, weights) with the minimum run length, since a boosted tree scores one class of many."""
    starts = np.full(votes.leaf_count, target_count - 1)
    np.minimum.at(starts, votes.leaves, votes.targets)
    length = int((votes.targets - starts[votes.leaves]).max(initial=0)) + 1
    starts = np.minimum(starts, target_count - length)
    combine, identity_value = AGGREGATES[aggregate]
    weights = np.full((votes.leaf_count, length), identity_value, dtype)
    indices = votes.leaves * length + votes.targets - starts[votes.leaves]
    combine.at(weights.reshape(-1), indices, votes.weights.astype(dtype))
    return starts, weights
