"""SparseToDenseMatMul in the compiled tier."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Node
from partita.operators.inference.math.sparse import sparse_to_dense_matmul as infer_shape
from partita.provider import OpSupport
from partita.sparse.layouts import Csr
from partita.sparse.tensor import SparseTensor
from partita.utils.locks import defer_fork
from partita_cpu.standalone.base import Standalone

_MIN_MULTIPLICATIONS_PER_THREAD = 1 << 22  # Fewer do not amortize starting a thread.


class SparseMatmul(Standalone):
    support = OpSupport("com.microsoft", "SparseToDenseMatMul", (1, None), ("float32", "float64"))

    @classmethod
    def get_refusal(cls, node: Node) -> str | None:
        if len(node.inputs) != 2 or len(node.reads) != 2 or len(node.outputs) != 1:
            return f"it has {len(node.reads)} inputs and {len(node.outputs)} outputs; expected 2 and 1"
        if unknown_names := node.attributes.keys() - {"alpha", "transA", "transB"}:
            return f"unknown attribute {min(unknown_names)!r}"
        a, b = node.reads
        if not a.info.is_sparse or not b.info.is_tensor:
            return f"expected a sparse tensor for '{a.name}' and a dense one for '{b.name}'"
        if (name := dtypes.get_name(a.dtype)) not in cls.support.dtypes:
            return f"sparse matmul of {name} is not compiled"
        return None

    def _compute_output(self, operands: Sequence[Any]) -> np.ndarray:
        return self._multiply_matrices(*operands, **self._node.attributes)

    def _multiply_matrices(
        self, a: SparseTensor, b: np.ndarray, alpha: float = 1.0, transA: int = 0, transB: int = 0
    ) -> np.ndarray:
        if a.dtype != b.dtype:
            raise ValueError(f"A has dtype {a.dtype} and B has {b.dtype}; expected equal dtypes")
        height, width = map(int, infer_shape(a, b, transA=transA, transB=transB))
        out = np.zeros((height, width), b.dtype)
        if not out.size or not a.values().size:
            return out
        dense = np.ascontiguousarray(b.T if transB else b)
        if isinstance(a.layout, Csr) and not transA:
            failed = self._multiply_csr(a.layout, a.values(), dense, out)
        else:
            rows, columns = a.layout.compute_coordinates(a.shape, a.values().shape)
            rows, columns = (columns, rows) if transA else (rows, columns)
            failed = self._multiply_coo(rows, columns, a.values().reshape(-1), dense, out)
        if failed:
            raise ValueError(f"an index of A is out of range for its shape {a.shape}")
        if alpha != 1:
            with np.errstate(all="ignore"):
                out *= alpha
        return out

    def _multiply_csr(self, csr: Csr, values: np.ndarray, dense: np.ndarray, out: np.ndarray) -> bool:
        kernels, arrays = self._prepare_operands(csr.outer(), csr.inner(), values, dense, out)
        arguments = *(array.ctypes.data for array in arrays), values.size, *dense.shape
        thread_count = min(self._thread_count, values.size * out.shape[1] // _MIN_MULTIPLICATIONS_PER_THREAD)
        if thread_count < 2:
            return bool(kernels.multiply_csr(*arguments, 0, len(out)))

        # Balance the threads by entry count, not by row count.
        outer = arrays[0]
        entry_bounds = (np.arange(1, thread_count) * values.size // thread_count).astype(outer.dtype)
        row_bounds = [0, *np.searchsorted(outer[:-1], entry_bounds).tolist(), len(out)]
        with ThreadPoolExecutor(thread_count - 1) as pool:
            others = pool.map(
                lambda i: kernels.multiply_csr(*arguments, *row_bounds[i : i + 2]), range(1, thread_count)
            )
            return any([kernels.multiply_csr(*arguments, *row_bounds[:2]), *others])

    def _multiply_coo(
        self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, dense: np.ndarray, out: np.ndarray
    ) -> bool:
        if not rows.size == columns.size == values.size:
            return True
        kernels, arrays = self._prepare_operands(rows, columns, values, dense, out)
        addresses = (array.ctypes.data for array in arrays)
        return bool(kernels.multiply_coo(*addresses, values.size, *dense.shape, len(out)))

    def _prepare_operands(
        self, first: np.ndarray, second: np.ndarray, *float_arrays: np.ndarray
    ) -> tuple[Any, list[np.ndarray]]:
        """Return the kernels, and their operands as contiguous arrays with one index dtype."""
        with defer_fork():
            from partita_cpu.kernels.sparse import get_sparse_kernels

        index_dtype, out = np.result_type(first, second), float_arrays[-1]
        arrays = [np.ascontiguousarray(indices, index_dtype) for indices in (first, second)]
        arrays += map(np.ascontiguousarray, float_arrays)
        return get_sparse_kernels(self._target, out.dtype, index_dtype, out.shape[1]), arrays
