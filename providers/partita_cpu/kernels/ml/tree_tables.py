"""The tables for the two algorithms that evaluate a forest, and the cost model that selects between them.

*Traversal* follows one row down a tree. A *sweep* evaluates every branch on a whole block of rows, a vector of bytes at
a time: it makes more comparisons, but no load depends on their results.
"""

import math
import weakref
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from partita.ir.dtypes import INT32, INT64
from partita.ir.trees import AGGREGATES, Forest
from partita_compiler.ir.buffers import Buffer, WeightBuffer
from partita_cpu.runtime.abi import L2_SCRATCH_BYTES
from partita_cpu.runtime.memory import allocate_aligned

INTERLEAVED_TREES = 16  # Trees that a row traverses at once, so that their loads overlap.
SWEEP_VECTORS = 8  # In a block of rows: enough to hide the latency of a comparison.
BIN_BYTES = L2_SCRATCH_BYTES // 2

# Approximate costs in cycles: of one level of a traversal, and of one vector at a branch or at a threshold.
_LEVEL_COST, _BRANCH_COST, _THRESHOLD_COST = 3.0, 1.5, 0.7
_MAX_SWEPT_LEAVES = 4096  # In one tree.


@dataclass(frozen=True)
class LeafTables:
    weights: Buffer  # Each leaf's scores, padded to `stride`.
    stride: int
    weight_offsets: Buffer | None  # Each leaf's offset in `weights`, if equal score vectors are stored once.
    targets: Buffer | None  # Each leaf's first target, unless every leaf scores all targets.


@dataclass(frozen=True)
class TraversalTables:
    """Leaves are stored after the branches, as nodes that are their own children. Node offsets count words."""

    roots: Buffer  # Padded to a multiple of INTERLEAVED_TREES.
    nodes: Buffer  # Two child offsets, a feature and a threshold, as integers of the threshold's width.
    first_leaf: int
    has_nan_first: bool  # If so, feature indices are doubled, and the low bit sends NaN to the first child.
    leaves: LeafTables


@dataclass(frozen=True)
class SweepTables:
    """A row's *bin* in a *column* is the number of thresholds that it exceeds, plus the minimum of `bin_dtype`.

    A column is a sorted subset of one feature's thresholds whose branches send NaN the same way. Leaves are numbered
    from left to right, and a row's state is the leftmost leaf that it can still reach. Branches are in preorder; each
    moves the rows that are at its leftmost leaf and exceed its threshold to the leftmost leaf of its right subtree.
    """

    bin_dtype: np.dtype  # The dtype of bins and leaf numbers.
    rows: int  # In a block.
    min_rows: int  # Traversal is faster for fewer rows.
    column_count: int
    columns: Buffer  # The feature, the bounds in `thresholds`, and NaN's bin.
    thresholds: Buffer
    starts: Buffer  # The first leaf of each tree. Tree t's first branch is `starts[t] - t`.
    branches: Buffer  # The column's offset; then threshold, source and destination, each repeated to fill a word.
    leaves: LeafTables


class EnsembleTables(NamedTuple):
    traversal: TraversalTables
    sweep: SweepTables | None


# The callback that removes an entry is built in, so no signal handler can run inside it.
_table_cache: dict[weakref.ref[Forest], dict[int, EnsembleTables]] = {}


def get_tables(forest: Forest, lanes: int) -> EnsembleTables:
    tables = _table_cache.setdefault(weakref.ref(forest, _table_cache.pop), {})
    if lanes not in tables:
        expanded = _expand_membership_tests(forest)
        tables[lanes] = EnsembleTables(_build_traversal_tables(expanded, lanes), _build_sweep_tables(expanded, lanes))
    return tables[lanes]


def _create_buffer(array: np.ndarray, dtype: np.dtype) -> Buffer:
    flat = allocate_aligned((array.size,), dtype)
    flat[:] = array.ravel()
    return WeightBuffer(dtype, flat.size, flat, (0,))


def _expand_membership_tests(forest: Forest) -> Forest:
    """Replace each membership test by a binary search, with a threshold on either side of each member."""
    is_number = ~np.isnan(forest.member_values)
    owners, starts = np.unique(forest.member_branches[is_number], return_index=True)
    if not len(owners):
        return forest
    columns = forest.children, forest.features, forest.thresholds, forest.nan_goes_first
    branches = list(zip(*(column.tolist() for column in columns), strict=True))

    def build_search(owner: int, bounds: list[float], low: int, high: int) -> int:
        """Return the subtree for the intervals `low` to `high` between `bounds`. Odd intervals are members."""
        children, feature, _, nan_is_member = branches[owner]
        if low == high:
            return children[1 - low % 2]
        middle = (low + high) // 2
        sides = build_search(owner, bounds, low, middle), build_search(owner, bounds, middle + 1, high)
        branches.append((sides, feature, bounds[middle], nan_is_member and middle > 0))
        return len(branches) - 1

    sets = np.split(forest.member_values[is_number], starts[1:])
    for owner, members in zip(owners.tolist(), map(np.unique, sets), strict=True):
        child_sizes = np.where(members == -np.inf, np.nan, np.nextafter(members, -np.inf))
        build_search(owner, np.stack([child_sizes, members], 1).ravel().tolist(), 0, 2 * len(members))
        branches[owner] = branches.pop()
    children, features, thresholds, nan_goes_first = (
        np.array(new, old.dtype) for new, old in zip(zip(*branches, strict=True), columns, strict=True)
    )
    return replace(forest, children=children, features=features, thresholds=thresholds, nan_goes_first=nan_goes_first)


def _build_leaf_tables(forest: Forest, order: np.ndarray, lanes: int) -> LeafTables:
    weights, weight_offsets = forest.leaf_weights[order], None
    length = weights.shape[1]
    stride = min(1 << (length - 1).bit_length(), -(-length // lanes) * lanes)
    if length > 1:  # A classifier's leaves are mostly pure, so its distinct score vectors fit in cache.
        byte_rows = weights.view(f"V{length * weights.itemsize}").ravel()
        _, first_indices, unique_indices = np.unique(byte_rows, return_index=True, return_inverse=True)
        weights, weight_offsets = weights[first_indices], _create_buffer(unique_indices * stride, INT64)
    identity_value = AGGREGATES[forest.aggregate][1]
    weights = np.pad(weights, ((0, 0), (0, stride - length)), constant_values=identity_value)
    targets = None if length == forest.target_count else _create_buffer(forest.leaf_targets[order], INT32)
    return LeafTables(_create_buffer(weights, forest.dtype), stride, weight_offsets, targets)


def _build_traversal_tables(forest: Forest, lanes: int) -> TraversalTables:
    branch_count, leaf_count = len(forest.children), len(forest.leaf_weights)
    word = np.dtype(f"u{forest.dtype.itemsize}")

    def get_node_offsets(children: np.ndarray) -> np.ndarray:
        return 4 * np.where(children < 0, ~children + branch_count, children).astype(INT64)

    has_nan_first = bool(forest.nan_goes_first.any())
    nodes = np.zeros((branch_count + leaf_count, 4), word)
    branches = nodes[:branch_count]
    branches[:, :2] = get_node_offsets(forest.children)
    branches[:, 2] = (forest.features.astype(word) << word.type(has_nan_first)) | (forest.nan_goes_first)
    branches[:, 3] = forest.thresholds.view(word)
    nodes[branch_count:, :2] = get_node_offsets(~np.arange(leaf_count))[:, None]
    roots = np.pad(get_node_offsets(forest.roots), (0, -len(forest.roots) % INTERLEAVED_TREES), "edge")
    leaves = _build_leaf_tables(forest, np.arange(leaf_count), lanes)
    return TraversalTables(
        _create_buffer(roots, INT64), _create_buffer(nodes, word), branch_count, has_nan_first, leaves
    )


class _ExpandedTrees(NamedTuple):
    """The trees with shared nodes duplicated, and their leaves numbered across the forest."""

    sizes: np.ndarray  # Leaves in each tree.
    leaves: np.ndarray  # The original index of each leaf.
    branches: np.ndarray  # The original index of each branch, tree by tree in preorder.
    leftmost: np.ndarray  # Each branch's leftmost leaf.
    middle: np.ndarray  # The leftmost leaf of its right subtree.
    level_count: int  # The sum of the trees' depths.


def _expand_trees(forest: Forest) -> _ExpandedTrees | None:
    """Return None if a tree has more than _MAX_SWEPT_LEAVES leaves."""
    levels, trees = [forest.roots], np.arange(len(forest.roots))
    counts, level_count = np.ones(len(trees), INT64), 0
    while (is_branch := levels[-1] >= 0).any():
        added = np.bincount(trees[is_branch], minlength=len(counts))
        counts, level_count = counts + added, level_count + int(np.count_nonzero(added))
        if counts.max() > _MAX_SWEPT_LEAVES:
            return None
        trees = trees[is_branch].repeat(2)
        levels.append(forest.children[levels[-1][is_branch]].ravel())

    sizes = [np.ones(len(level), INT64) for level in levels]
    for level_index in reversed(range(len(levels) - 1)):
        sizes[level_index][levels[level_index] >= 0] = sizes[level_index + 1].reshape(-1, 2).sum(1)
    leaves, first_indices, branch_tables = np.empty(counts.sum(), INT64), np.cumsum(counts) - counts, []
    for level, child_sizes in zip(levels, [*sizes[1:], counts[:0]], strict=True):
        leaves[first_indices[level < 0]] = ~level[level < 0]
        leftmost = first_indices[level >= 0]
        middle = leftmost + child_sizes[::2]
        branch_tables.append(np.stack([level[level >= 0], leftmost, middle]))
        first_indices = np.stack([leftmost, middle], 1).ravel()
    table = np.concatenate(branch_tables, 1)
    branches, leftmost, middle = table[:, np.argsort(table[1], kind="stable")]
    return _ExpandedTrees(counts, leaves, branches, leftmost, middle, level_count)


def _build_columns(forest: Forest, capacity: int) -> tuple[np.ndarray, ...]:
    """Return the columns, their thresholds, each branch's column, and its position in that column."""
    group_keys = 2 * forest.features.astype(INT64) + forest.nan_goes_first
    # Every number exceeds a threshold of NaN, so NaN sorts first.
    values, value_indices = np.unique(-forest.thresholds, return_inverse=True)
    tests, test_indices = np.unique((group_keys + 1) * len(values) - 1 - value_indices, return_inverse=True)
    group_keys, thresholds = tests // len(values), -values[::-1][tests % len(values)]
    positions = (np.arange(len(tests)) - np.searchsorted(group_keys, group_keys)) % capacity
    starts = np.flatnonzero(positions == 0)
    stops = np.append(starts[1:], len(tests))
    nan_bins = np.where(group_keys[starts] % 2, 0, stops - starts)
    columns = np.stack([group_keys[starts] // 2, starts, stops, nan_bins], 1)
    return columns, thresholds, np.cumsum(positions == 0)[test_indices] - 1, positions[test_indices]


def _build_sweep_tables(forest: Forest, lanes: int) -> SweepTables | None:
    """Return None if traversal is faster for every row count."""
    if (trees := _expand_trees(forest)) is None or not trees.level_count:
        return None
    bin_dtype: np.dtype = np.dtype(np.int8 if trees.sizes.max() <= 256 else np.int16)
    limits, rows = np.iinfo(bin_dtype), SWEEP_VECTORS * 4 * lanes // bin_dtype.itemsize
    columns, thresholds, branch_columns, branch_positions = _build_columns(forest, limits.max - limits.min)
    cost = SWEEP_VECTORS * len(trees.branches) * _BRANCH_COST + rows * len(columns)
    cost += rows * forest.dtype.itemsize / (4 * lanes) * len(thresholds) * _THRESHOLD_COST
    min_rows = math.ceil(cost / (trees.level_count * _LEVEL_COST))
    if min_rows > rows or len(columns) * rows * bin_dtype.itemsize > BIN_BYTES:
        return None

    first_leaves = np.cumsum(trees.sizes) - trees.sizes
    base = first_leaves.repeat(trees.sizes - 1)
    fields = [branch_positions[trees.branches] + limits.min, trees.leftmost - base, trees.middle - base]
    words = np.stack(fields, 1).astype(bin_dtype).repeat(4 // bin_dtype.itemsize, 1).view(INT32)
    return SweepTables(
        bin_dtype=bin_dtype,
        rows=rows,
        min_rows=min_rows,
        column_count=len(columns),
        columns=_create_buffer(columns, INT64),
        thresholds=_create_buffer(thresholds, forest.dtype),
        starts=_create_buffer(np.append(0, np.cumsum(trees.sizes)), INT64),
        branches=_create_buffer(np.column_stack([branch_columns[trees.branches] * rows, words]), INT32),
        leaves=_build_leaf_tables(forest, trees.leaves, lanes),
    )
