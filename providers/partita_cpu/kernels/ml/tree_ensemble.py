"""The kernel for a tree ensemble. `tree_tables` describes its two algorithms, traversal and sweep.

A task processes a block of rows. For each group of trees, it finds each row's leaves and then adds their scores in tree
order, so that sums round as in the reference. The lowering has checked the feature count, and every other index comes
from the validated forest.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from partita.ir.dtypes import INT32, INT64
from partita.ir.trees import AGGREGATES
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.scalars import Read, Scalar
from partita_compiler.ir.tensors import Axes, TreeEnsemble
from partita_cpu.codegen import functions
from partita_cpu.codegen.builder import BYTE, Operand, Pointer, Value, get_llvm_type
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.ml.tree_tables import (
    BIN_BYTES,
    INTERLEAVED_TREES,
    SWEEP_VECTORS,
    LeafTables,
    SweepTables,
    TraversalTables,
    get_tables,
)

_TREES_PER_GROUP = 32  # A multiple of INTERLEAVED_TREES.
_MAX_ROWS = 256  # Per block, for traversal.
_MIN_TRAVERSALS_PER_TASK = 1024  # This many (row, tree) pairs amortize waking a thread.
_ACCUMULATOR_COUNT = 8  # Vectors of scores that are kept in registers.
_COMBINE = {"SUM": "add", "MIN": "min", "MAX": "max"}

# Maps a tree's index in its group and a row's index in its block to a leaf index, as two terms. Keeping them apart lets
# the tree's term be added to a table's address once for all rows.
LeafLocator = Callable[[Value, Value], tuple[Operand, Value]]


def create_tree_ensemble_kernel(ensemble: TreeEnsemble, scores: Read, target: Target) -> Kernel:
    forest = ensemble.forest
    return TreeEnsembleKernel(
        (ensemble.axes[0], ensemble.feature_axis),
        ensemble.feature_value,
        scores.buffer,
        len(forest.roots),
        forest.target_count,
        forest.leaf_weights.shape[1],
        forest.aggregate,
        *get_tables(forest, target.lanes),
    )


@dataclass(frozen=True)
class TreeEnsembleKernel(Kernel):
    axes: Axes  # Rows and features.
    feature_value: Scalar
    scores: Buffer
    tree_count: int
    target_count: int
    scores_per_leaf: int
    aggregate: str
    traversal: TraversalTables
    sweep: SweepTables | None

    def emit_body(self, context: KernelContext) -> None:
        builder, sweep, row_count = context.builder, self.sweep, context.scope.emit_extent(self.axes[0])
        balanced_size = builder.ceil_divide(row_count, 2 * context.thread_count)
        min_size = -(-_MIN_TRAVERSALS_PER_TASK // self.tree_count)
        size = builder.minimum(builder.maximum(balanced_size, min_size), _MAX_ROWS)
        if sweep:
            size = builder.select(row_count >= context.thread_count * sweep.min_rows, sweep.rows, size)
            size = builder.minimum(size, sweep.rows)
        context.declare_tasks(builder.ceil_divide(row_count, size))

        first = context.task * size
        block = _BlockEmitter(self, context, first, builder.minimum(row_count - first, size))
        identity_value = builder.to_value(AGGREGATES[self.aggregate][1], self.feature_value.dtype)
        block.map_scores(lambda _: identity_value)
        if sweep:
            with builder.emit_if(block.row_count >= sweep.min_rows):
                block.emit_sweep(sweep)
        with builder.emit_if(block.row_count < (sweep.min_rows if sweep else _MAX_ROWS + 1)):
            block.emit_traversal(self.traversal)
        if self.aggregate != "SUM":
            block.map_scores(lambda score: builder.select(score.compare("eq", identity_value), 0, score))


class _BlockEmitter:
    """Emits the code for one task's rows."""

    def __init__(self, kernel: TreeEnsembleKernel, context: KernelContext, first: Value, count: Value) -> None:
        self.kernel, self.builder, self.scope = kernel, context.builder, context.scope
        self.first_row, self.row_count, self.dtype = first, count, kernel.feature_value.dtype
        self.tables = context.scope.pointers
        self.scores = self.tables[kernel.scores] + first * kernel.target_count
        self.bins = context.scratch.cast(BYTE)
        self.leaf_indices = self.bins + BIN_BYTES  # The leaves of one group of trees.

    def load_feature(self, row: Operand, feature: Value) -> Value:
        coordinates = dict(zip(self.kernel.axes, (self.first_row + row, feature), strict=True))
        return self.scope.create_child(coordinates).emit_value(self.kernel.feature_value)

    def map_scores(self, transform: Callable[[Value], Value]) -> None:
        builder, lanes, size = (self.builder, self.builder.target.lanes, self.row_count * self.kernel.target_count)
        with builder.emit_for(0, size, lanes) as start:
            mask = builder.iota(lanes, INT32) < builder.minimum(size - start, lanes).to(INT32)
            transformed = transform(self.scores.load(start, lanes, mask))
            self.scores.store(start, transformed.splat(lanes), mask)

    def emit_traversal(self, traversal: TraversalTables) -> None:
        builder, leaf_indices, roots = self.builder, self.leaf_indices.cast(INT64), self.tables[traversal.roots]
        with builder.emit_for(0, self.kernel.tree_count, _TREES_PER_GROUP) as group:
            size = builder.minimum(self.kernel.tree_count - group, _TREES_PER_GROUP)
            with builder.emit_for(0, size, INTERLEAVED_TREES) as tree, builder.emit_for(0, self.row_count) as row:
                offsets = [builder.new_variable(roots[group + tree + k]) for k in range(INTERLEAVED_TREES)]
                with builder.emit_loop() as break_unless:
                    for offset in offsets:
                        offset.value = self._find_child(traversal, row, offset.value)
                    minimum = functools.reduce(builder.minimum, [offset.value for offset in offsets])
                    break_unless(minimum < 4 * traversal.first_leaf)
                for k, offset in enumerate(offsets):
                    leaf_indices[row * _TREES_PER_GROUP + tree + k] = (offset.value >> 2) - traversal.first_leaf
            self._add_scores(traversal.leaves, size, lambda tree, row: (0, leaf_indices[row * _TREES_PER_GROUP + tree]))

    def _find_child(self, traversal: TraversalTables, row: Value, offset: Value) -> Value:
        node = self.tables[traversal.nodes] + offset
        feature = node[2].to(INT64)
        x = self.load_feature(row, feature >> int(traversal.has_nan_first))
        goes_first = (x <= node.cast(self.dtype)[3]).to(INT64)
        if traversal.has_nan_first:
            goes_first |= x.compare("ne", x).to(INT64) & feature
        return node[goes_first ^ 1].to(INT64)

    def emit_sweep(self, sweep: SweepTables) -> None:
        builder, starts = self.builder, self.tables[sweep.starts]
        bins, leaf_indices = self.bins.cast(sweep.bin_dtype), self.leaf_indices.cast(sweep.bin_dtype)
        lanes = sweep.rows // SWEEP_VECTORS
        self._find_bins(sweep, bins, lanes)

        def splat_word(word: Value) -> Value:
            """Broadcast a 32-bit word, which is one load instruction, unlike broadcasting a byte."""
            words = word.splat(builder.target.lanes)
            ref = builder.emit_assignment(f"bitcast {words} to {get_llvm_type(sweep.bin_dtype, lanes)}")
            return Value(builder, ref, sweep.bin_dtype, lanes)

        with builder.emit_for(0, self.kernel.tree_count, _TREES_PER_GROUP) as group:
            size = builder.minimum(self.kernel.tree_count - group, _TREES_PER_GROUP)
            with builder.emit_for(0, size) as tree:
                leaves = [builder.new_variable(0, sweep.bin_dtype, lanes) for _ in range(SWEEP_VECTORS)]
                start, stop = (starts[n] - n for n in (group + tree, group + tree + 1))
                with builder.emit_for(start * 4, stop * 4, 4) as offset:
                    branch = self.tables[sweep.branches] + offset
                    column = bins + branch[0].to(INT64)
                    threshold, source, destination = (splat_word(branch[k]) for k in (1, 2, 3))
                    for k, leaf in enumerate(leaves):
                        exceeds = column.load(k * lanes, lanes) > threshold
                        goes_right = exceeds & leaf.value.compare("eq", source)
                        leaf.value = builder.select(goes_right, destination, leaf.value)
                for k, leaf in enumerate(leaves):
                    leaf_indices.store(tree * sweep.rows + k * lanes, leaf.value)

            def locate_leaf(tree: Value, row: Value, group: Value = group) -> tuple[Operand, Value]:
                unsigned_indices = leaf_indices.cast(np.dtype(f"u{sweep.bin_dtype.itemsize}"))
                index = (unsigned_indices + tree * sweep.rows)[row].to(INT64)
                return starts[group + tree], index

            self._add_scores(sweep.leaves, size, locate_leaf)

    def _find_bins(self, sweep: SweepTables, bins: Pointer, lanes: int) -> None:
        """Compute each row's bins. Lanes past the end of the block repeat its last row."""
        builder, minimum = self.builder, int(np.iinfo(sweep.bin_dtype).min)
        with builder.emit_for(0, self.row_count, lanes) as start, builder.emit_for(0, sweep.column_count) as index:
            column = self.tables[sweep.columns] + 4 * index
            rows = builder.minimum(builder.iota(lanes) + start, self.row_count - 1)
            x = self.load_feature(rows, column[0]).splat(lanes)
            exceeded_count = builder.new_variable(0, INT32, lanes)
            with builder.emit_for(column[1], column[2]) as offset:
                is_within = x <= self.tables[sweep.thresholds][offset]
                exceeded_count.value = builder.select(is_within, exceeded_count.value, exceeded_count.value + 1)
            bin_index = builder.select(x.compare("ne", x), column[3].to(INT32), exceeded_count.value)
            bins.store(index * sweep.rows + start, (bin_index + minimum).to(sweep.bin_dtype))

    def _add_scores(self, leaves: LeafTables, trees: Value, locate_leaf: LeafLocator) -> None:
        builder, count, length = self.builder, self.kernel.target_count, self.kernel.scores_per_leaf
        lanes = min(leaves.stride, builder.target.lanes)

        def load_entry(table: Buffer, leaf: tuple[Operand, Value]) -> Value:
            return (self.tables[table] + leaf[0])[leaf[1]]

        def accumulate_score(score: Value, leaf: tuple[Operand, Value], offset: Operand) -> Value:
            if leaves.weight_offsets:
                weights = (self.tables[leaves.weights] + offset).load(load_entry(leaves.weight_offsets, leaf), lanes)
            else:
                weights = load_entry(leaves.weights, leaf)
            return functions.emit_function(_COMBINE[self.kernel.aggregate], [score, weights], self.dtype)

        with builder.emit_for(0, length, lanes) as offset:
            mask = builder.iota(lanes, INT32) < (length - offset).to(INT32) if length % lanes else None
            if leaves.targets:
                with builder.emit_for(0, trees) as tree, builder.emit_for(0, self.row_count) as row:
                    leaf = locate_leaf(tree, row)
                    index = row * count + load_entry(leaves.targets, leaf).to(INT64) + offset
                    score = self.scores.load(index, lanes, mask)
                    self.scores.store(index, accumulate_score(score, leaf, offset), mask)
                return
            unrolled_rows = self.row_count & -_ACCUMULATOR_COUNT
            for start, stop, step in (0, unrolled_rows, _ACCUMULATOR_COUNT), (unrolled_rows, self.row_count, 1):
                with builder.emit_for(start, stop, step) as row:
                    pointers = [self.scores + ((row + k) * count + offset) for k in range(step)]
                    sums = [builder.new_variable(pointer.load(0, lanes, mask)) for pointer in pointers]
                    with builder.emit_for(0, trees) as tree:
                        for k, accumulator in enumerate(sums):
                            accumulator.value = accumulate_score(accumulator.value, locate_leaf(tree, row + k), offset)
                    for pointer, accumulator in zip(pointers, sums, strict=True):
                        pointer.store(0, accumulator.value, mask)
