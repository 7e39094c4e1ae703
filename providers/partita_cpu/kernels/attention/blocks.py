"""Attention for a block of queries, with one query in each lane.

Keys and values are then read in place, and the softmax needs no reduction across lanes. It is computed online, so only
one block of scores is stored at a time.
"""

from partita.ir import dims
from partita.ir.dims import Symbol
from partita.ir.dtypes import BOOL, FLOAT32, INT64
from partita_compiler.ir import attention_scores
from partita_compiler.ir.scalars import Accumulator, Read, Scalar
from partita_compiler.ir.tensors import Attention
from partita_cpu.codegen import functions
from partita_cpu.codegen.builder import Operand, Pointer, Value
from partita_cpu.codegen.emitter import Emitter, count_strided_reads
from partita_cpu.kernels.attention import masks, online_softmax
from partita_cpu.kernels.base import KernelContext
from partita_cpu.kernels.microkernels.base import MAX_TILE_ROWS, Microkernel, MicrokernelArguments
from partita_cpu.kernels.microkernels.floats import FLOAT32_MICROKERNEL

_KEY_BLOCK_SIZE = 96  # A block's scores fit in L1 cache. It is a multiple of the tile heights 6 and 8.
_MAX_TRANSPOSED_BIASES = 4

Span = tuple[Symbol, Operand, Value]  # An axis, a start index and a length.
StridedMatrix = tuple[Pointer, Operand, Operand]  # The first element, the row stride and the K stride.


class QueryBlock:
    """The matrices in scratch memory have a row for each feature or key, and a column for each query."""

    microkernel: Microkernel = FLOAT32_MICROKERNEL

    def __init__(
        self, attention: Attention, target: Read, context: KernelContext, scope: Emitter, vectors: tuple[Value, Value]
    ) -> None:
        self.attention, self.target, self.context, self.builder = attention, target, context, context.builder
        self.lanes = lanes = context.builder.target.lanes
        self.scope, self.first_query, self.vector_count = scope, vectors[0] * lanes, vectors[1] - vectors[0]
        self.width = self.vector_count * lanes
        self.query_count = scope.emit_extent(attention.query_axis)
        feature_axes = attention.head_dim_axis, attention.value_axis
        head_size, value_size = (-(-int(axis.extent or 0) // lanes) * lanes for axis in feature_axes)
        self.transpose_buffer = context.scratch + 64  # After the indirection buffer.
        self.running_maxima = self.transpose_buffer + lanes * lanes
        self.running_sums = self.running_maxima + self.width
        self.queries = self.running_sums + self.width
        self.results = self.queries + self.width * head_size
        self.scores = self.results + self.width * value_size
        self.free_scratch = self.scores + (self.width + _MAX_TRANSPOSED_BIASES * lanes) * _KEY_BLOCK_SIZE
        self.biases = dict.fromkeys(attention_scores.iterate_biases(attention.score))
        # Query-major masks and biases are transposed into these buffers, to have one query in each lane.
        biases = list(filter(self._should_transpose, self.biases))
        self.transposed_biases = {
            bias: self.scores + (self.width + index * lanes) * _KEY_BLOCK_SIZE
            for index, bias in enumerate(biases[:_MAX_TRANSPOSED_BIASES])
        }

    def _should_transpose(self, bias: Scalar) -> bool:
        axes = self.attention.key_axis, self.attention.query_axis
        by_key, by_query = (count_strided_reads([bias], axis) for axis in axes)
        return by_key < by_query and bias.symbols.issuperset(axes) and bias.dtype in (FLOAT32, BOOL)

    def emit_attention(self) -> None:
        builder, attention, lanes = self.builder, self.attention, self.lanes
        head_size, value_size = map(self.scope.emit_extent, (attention.head_dim_axis, attention.value_axis))
        features, value_features = (attention.head_dim_axis, 0, head_size), (attention.value_axis, 0, value_size)
        with builder.emit_for(0, self.width, lanes) as column:
            self._store_transposed_block(attention.query, features, column, self.queries + column, self.width)
            self.running_maxima.store(column, builder.to_value(online_softmax.INITIAL_MAX, FLOAT32).splat(lanes))
            self.running_sums.store(column, builder.to_value(0, FLOAT32).splat(lanes))
        key_count = self._count_keys()
        with builder.emit_for(0, key_count, _KEY_BLOCK_SIZE) as key:
            keys = attention.key_axis, key, builder.minimum(key_count - key, _KEY_BLOCK_SIZE)
            self._emit_gemm(attention.key, keys, features, self.queries, self.scores, 0)
            with builder.emit_for(0, self.width, lanes) as column:
                self._update_softmax(column, keys)
            self._emit_gemm(attention.value, value_features, keys, self.scores, self.results, key)
        with builder.emit_for(0, self.width, lanes) as column:
            self._store_results(column)

    def _count_keys(self) -> Value:
        builder, attention, lanes = self.builder, self.attention, self.lanes
        if not masks.may_mask_keys(attention):
            return self.scope.emit_extent(attention.key_axis)

        def sum_query_squares() -> Value:
            square_sum = builder.new_variable(0, FLOAT32, lanes)
            with builder.emit_for(0, self.width * self.scope.emit_extent(attention.head_dim_axis), lanes) as offset:
                vector = self.queries.load(offset, lanes)
                square_sum.value += vector * vector
            return functions.reduce_lanes("add", square_sum.value)

        last = builder.minimum(self.first_query + self.width, self.query_count) - 1
        return masks.count_visible_keys(attention, self.scope, self.first_query, last, sum_query_squares)

    def _emit_gemm(
        self, left: Scalar, rows: Span, k_span: Span, panel: Pointer, sums: Pointer, k_offset: Operand
    ) -> None:
        self._emit_tiles(self._get_matrix(left, rows, k_span), rows[2], k_span[2], panel, sums, k_offset)

    def _get_matrix(self, left: Scalar, rows: Span, k_span: Span) -> StridedMatrix:
        assert isinstance(left, Read)
        (row_axis, first_row, _), (k_axis, first_k, _) = rows, k_span
        origin = self.scope.create_child({row_axis: first_row, k_axis: first_k})
        pointer, offset, _ = origin.emit_address(left)
        row_stride, k_stride = (
            self.scope.emit_index(dims.get_coefficient(left.address, axis) or 0) for axis in (row_axis, k_axis)
        )
        return pointer + offset, row_stride, k_stride

    def _emit_tiles(
        self, matrix: StridedMatrix, row_count: Value, length: Value, panel: Pointer, sums: Pointer, k_offset: Operand
    ) -> None:
        builder, table, width = self.builder, self.context.scratch.cast(INT64), self.width
        origin, row_stride, k_stride = matrix
        widest = self.microkernel.list_vector_counts(builder.target)[-1]
        heights = (self.microkernel.get_tile_height(builder.target, count) for count in (widest - 1, widest))
        tile_count = builder.ceil_divide(row_count, builder.select(self.vector_count < widest, *heights))
        min_height, remainder = row_count // tile_count, row_count % tile_count
        row_offsets = builder.iota(MAX_TILE_ROWS) * (row_stride * FLOAT32.itemsize)
        with builder.emit_for(0, tile_count) as tile:
            row = tile * min_height + builder.minimum(tile, remainder)
            table.store(0, (origin + row * row_stride).address + row_offsets)
            tile_sums = sums + row * width
            args = MicrokernelArguments(table, 1, length, k_stride, panel, width, tile_sums, k_offset, panel, 0)
            height = min_height + (tile < remainder).to(INT64)
            self.microkernel.emit_call(self.context.microkernel_table, self.vector_count, height, args)

    def _update_softmax(self, column: Value, keys: Span) -> None:
        """Convert one vector's dot products to softmax weights, and rescale the results of earlier blocks."""
        builder, attention, lanes, block = self.builder, self.attention, self.lanes, self.scores + column
        _, first_key, count = keys
        for bias, buffer in self.transposed_biases.items():
            self._store_transposed_block(bias, keys, column, buffer, lanes)
        scope = self.scope.vectorize_axis(attention.query_axis, self.first_query + column, lanes, self.query_count)
        scope.hoist_invariants(bias for bias in self.biases if bias not in self.transposed_biases)
        old_max = self.running_maxima.load(column, lanes)
        block_max = builder.new_variable(old_max)
        with builder.emit_for(0, count) as key:
            bindings: dict[object, Value] = {
                bias: buffer.load(key * lanes, lanes).to(bias.dtype) for bias, buffer in self.transposed_biases.items()
            }
            bindings[attention.key_axis] = key + first_key
            bindings[Accumulator()] = block.load(key * self.width, lanes)
            score = scope.create_child(bindings).emit_value(attention.score)
            block.store(key * self.width, score)
            block_max.value = builder.maximum(score, block_max.value)
        running_max = online_softmax.update_running_max(old_max, block_max.value)
        rescale_factor = online_softmax.emit_weight(old_max, running_max)
        block_sum = builder.new_variable(0, FLOAT32, lanes)
        with builder.emit_for(0, count) as key:
            weight = online_softmax.emit_weight(block.load(key * self.width, lanes), running_max)
            block.store(key * self.width, weight)
            block_sum.value += weight
        self.running_maxima.store(column, running_max)
        running_sum = builder.fma(self.running_sums.load(column, lanes), rescale_factor, block_sum.value)
        self.running_sums.store(column, running_sum)
        needs_rescale = (builder.to_value(first_key) > 0) & (running_max > old_max).reduce_or()
        with builder.emit_if(needs_rescale), builder.emit_for(0, self.scope.emit_extent(attention.value_axis)) as row:
            offset = row * self.width + column
            self.results.store(offset, self.results.load(offset, lanes) * rescale_factor)

    def _vectorize_axis(self, query: Value, axis: Symbol, start: Value) -> Emitter:
        is_divisible = isinstance(axis.extent, int) and axis.extent % self.lanes == 0
        limit = None if is_divisible else self.scope.emit_extent(axis)
        query_scope = self.scope.create_child({self.attention.query_axis: query})
        return query_scope.vectorize_axis(axis, start, self.lanes, limit)

    def _transpose_square(self, source: Pointer, row_stride: Operand, target: Pointer, target_stride: Operand) -> None:
        rows = [source.load(row_stride * row, self.lanes) for row in range(self.lanes)]
        for row, vector in enumerate(functions.transpose_vectors(rows)):
            target.store(target_stride * row, vector)

    def _store_transposed_block(
        self, expression: Scalar, span: Span, column: Value, target: Pointer, row_stride: Operand
    ) -> None:
        """Evaluate `expression` over `span` for one vector of queries, and store it with one query in each lane."""
        builder, lanes, (axis, first, count) = self.builder, self.lanes, span
        with builder.emit_for(0, count, lanes) as start:
            with builder.emit_for(0, lanes) as lane:
                # Unused lanes repeat the last query, so that they do not compute on arbitrary values.
                query = builder.minimum(self.first_query + column + lane, self.query_count - 1)
                values = self._vectorize_axis(query, axis, start + first).emit_value(expression)
                self.transpose_buffer.store(lane * lanes, values.splat(lanes))
            self._transpose_square(self.transpose_buffer, lanes, target + start * row_stride, row_stride)

    def _store_results(self, column: Value) -> None:
        builder, attention, lanes, first = self.builder, self.attention, self.lanes, self.first_query + column
        self.running_sums.store(column, 1.0 / self.running_sums.load(column, lanes))
        with builder.emit_for(0, self.scope.emit_extent(attention.value_axis), lanes) as start:
            origin = self.results + (start * self.width + column)
            self._transpose_square(origin, self.width, self.transpose_buffer, lanes)
            with builder.emit_for(0, builder.minimum(self.query_count - first, lanes)) as lane:
                sums, inverse = self.transpose_buffer.load(lane * lanes, lanes), self.running_sums[column + lane]
                result = online_softmax.normalize_output(sums, inverse, attention.zeroes_nan)
                self._vectorize_axis(first + lane, attention.value_axis, start).store_value(self.target, result)
