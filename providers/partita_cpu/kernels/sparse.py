"""Kernels for a sparse matrix times a dense one.

Cache misses on rows of the dense matrix dominate, so rows are prefetched. The caller owns the index arrays and can
change them at any time, so every index is checked where it is used.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from partita.ir.dtypes import INT64
from partita_cpu.codegen import jit
from partita_cpu.codegen.builder import FunctionBuilder, ModuleBuilder, Pointer, Value
from partita_cpu.codegen.target import Target

_PREFETCH_DISTANCE = 32  # In nonzero entries.
_CACHE_LINE_BYTES = 64
_MAX_PREFETCHED_LINES = 4  # Per row; the hardware prefetcher handles the rest of a longer one.
_CSR_PARAMETER_COUNT, _COO_PARAMETER_COUNT = 10, 9


class _SparseEmitter:
    def __init__(self, target: Target, dtype: np.dtype, index_dtype: np.dtype, vector_count: int) -> None:
        self.module, self._dtype, self._index_dtype = ModuleBuilder(target), dtype, index_dtype
        self._lanes, self._vectors = _get_lane_count(target, dtype), vector_count
        self._emit_csr(FunctionBuilder(self.module, "multiply_csr", _CSR_PARAMETER_COUNT))
        self._emit_coo(FunctionBuilder(self.module, "multiply_coo", _COO_PARAMETER_COUNT))

    def _emit_csr(self, builder: FunctionBuilder) -> None:
        """Compute rows `first` to `last` of the result, accumulating in registers."""
        *addresses, count, k, width, first, last = builder.parameters
        outer, inner = (builder.to_pointer(address, self._index_dtype) for address in addresses[:2])
        values, dense, out = (builder.to_pointer(address, self._dtype) for address in addresses[2:])
        with builder.emit_for(first, last) as row:
            start, stop = outer[row].to(INT64), outer[row + 1].to(INT64)
            with builder.emit_if((start < 0) | (stop < start) | (stop > count)):
                builder.emit_return(1)
            with builder.emit_for(0, width, self._lanes * self._vectors) as first_column:
                tile_vectors = self._get_tile_vectors(builder, first_column, width)
                sums = [builder.new_variable(0, self._dtype, self._lanes) for _ in tile_vectors]
                with builder.emit_for(start, stop) as entry:
                    self._prefetch_row(builder, inner, entry, count, dense + first_column, width)
                    source = dense + _check_index(builder, inner[entry], k) * width
                    for accumulator, (column, mask) in zip(sums, tile_vectors, strict=True):
                        vector = source.load(column, self._lanes, mask)
                        accumulator.value = builder.fma(values[entry], vector, accumulator.value)
                for accumulator, (column, mask) in zip(sums, tile_vectors, strict=True):
                    (out + row * width).store(column, accumulator.value, mask)

    def _emit_coo(self, builder: FunctionBuilder) -> None:
        """Add each entry's contribution to the result. Entries may be in any order."""
        *addresses, count, k, width, height = builder.parameters
        rows, columns = (builder.to_pointer(address, self._index_dtype) for address in addresses[:2])
        values, dense, out = (builder.to_pointer(address, self._dtype) for address in addresses[2:])
        with builder.emit_for(0, count) as entry:
            self._prefetch_row(builder, columns, entry, count, dense, width)
            self._prefetch_row(builder, rows, entry, count, out, width)
            source = dense + _check_index(builder, columns[entry], k) * width
            target = out + _check_index(builder, rows[entry], height) * width
            with builder.emit_for(0, width, self._lanes * self._vectors) as first_column:
                for column, mask in self._get_tile_vectors(builder, first_column, width):
                    vector, previous = (p.load(column, self._lanes, mask) for p in (source, target))
                    target.store(column, builder.fma(values[entry], vector, previous), mask)

    def _get_tile_vectors(
        self, builder: FunctionBuilder, first_column: Value, width: Value
    ) -> list[tuple[Value, Value]]:
        """Return the first column and the mask of each vector in a tile."""
        starts = [first_column + vector * self._lanes for vector in range(self._vectors)]
        return [(start, builder.iota(self._lanes) < width - start) for start in starts]

    def _prefetch_row(
        self, builder: FunctionBuilder, indices: Pointer, entry: Value, count: Value, matrix: Pointer, width: Value
    ) -> None:
        row = matrix + indices[builder.minimum(entry + _PREFETCH_DISTANCE, count - 1)].to(INT64) * width
        tile, line = self._lanes * self._vectors, _CACHE_LINE_BYTES // self._dtype.itemsize
        for offset in range(0, min(tile, _MAX_PREFETCHED_LINES * line), line):
            row.prefetch(offset)
        row.prefetch(builder.minimum(width, tile) - 1)  # Rows are seldom aligned to cache lines.


def _check_index(builder: FunctionBuilder, index: Value, limit: Value) -> Value:
    wide = index.to(INT64)
    with builder.emit_if((wide < 0) | (wide >= limit)):
        builder.emit_return(1)
    return wide


def _get_lane_count(target: Target, dtype: np.dtype) -> int:
    return target.lanes * 4 // dtype.itemsize


class SparseKernels:
    """Each function takes addresses and sizes, releases the GIL, and returns nonzero for an out-of-range index."""

    def __init__(self, target: Target, dtype: np.dtype, index_dtype: np.dtype, vector_count: int) -> None:
        parameters = target, dtype, index_dtype, vector_count
        description = f"sparse matmul {dtype} {index_dtype} {vector_count}"
        self._library = jit.load_library(description, target, lambda: _SparseEmitter(*parameters).module)
        self.multiply_csr = self._bind_function("multiply_csr", _CSR_PARAMETER_COUNT)
        self.multiply_coo = self._bind_function("multiply_coo", _COO_PARAMETER_COUNT)

    def _bind_function(self, name: str, parameter_count: int) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + parameter_count))(self._library.find_address(name))


_load_kernels = cache(SparseKernels)


def get_sparse_kernels(target: Target, dtype: np.dtype, index_dtype: np.dtype, width: int) -> SparseKernels:
    vector_count = -(-width // _get_lane_count(target, dtype))
    return _load_kernels(target, dtype, index_dtype, vector_count if vector_count <= 2 else 4)
