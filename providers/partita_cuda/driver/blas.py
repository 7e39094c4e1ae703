"""Matrix multiplication on cuBLASLt. CuPy's own wrappers cannot be captured in a graph."""

import weakref
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublas, cublasLt

from partita.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from partita_cuda.gpu import MatmulProblem, MatrixLayout

_DATA_TYPES = {FLOAT32: CudaDataType.CUDA_R_32F, FLOAT16: CudaDataType.CUDA_R_16F, BFLOAT16: CudaDataType.CUDA_R_16BF}
_ONE_AND_ZERO = np.array([1, 0], np.float32)
_Attribute = cublasLt.MatmulDescAttribute


def _set_attribute(setter: Any, handle: int, attribute: int, value: np.generic) -> None:
    buffer = np.array(value)
    setter(handle, attribute, buffer.ctypes.data, buffer.nbytes)


class Matmul:
    """cuBLASLt is column-major, so this computes the transposed result: right^T @ left^T."""

    def __init__(self, handle: int, problem: MatmulProblem, workspace: Any, workspace_size: int) -> None:
        self._handle, self._workspace, self._workspace_size = handle, workspace, workspace_size
        compute_types = cublas.ComputeType
        is_tf32 = problem.allows_tf32 and problem.dtype == FLOAT32
        compute = compute_types.COMPUTE_32F_FAST_TF32 if is_tf32 else compute_types.COMPUTE_32F
        self._descriptor = cublasLt.matmul_desc_create(compute, _DATA_TYPES[FLOAT32])
        weakref.finalize(self, cublasLt.matmul_desc_destroy, self._descriptor)
        rows, columns = problem.left.rows, problem.right.columns
        self._right_layout = self._create_layout(problem.right, problem.dtype, problem.batch_count, _Attribute.TRANSA)
        self._left_layout = self._create_layout(problem.left, problem.dtype, problem.batch_count, _Attribute.TRANSB)
        result = MatrixLayout(rows, columns, columns, 1, rows * columns)
        self._result_layout = self._create_layout(result, FLOAT32, problem.batch_count, None)
        if problem.has_bias:
            self._set_descriptor_attribute(_Attribute.EPILOGUE, np.uint32(cublasLt.Epilogue.BIAS))

        preference, algorithm_count = cublasLt.matmul_preference_create(), np.zeros(1, np.int32)
        weakref.finalize(self, cublasLt.matmul_preference_destroy, preference)
        limit = cublasLt.MatmulPreferenceAttribute.MAX_WORKSPACE_BYTES
        _set_attribute(cublasLt.matmul_preference_set_attribute, preference, limit, np.uint64(workspace_size))
        self._heuristic_result = cublasLt.MatmulHeuristicResult(1)
        layouts = self._right_layout, self._left_layout, self._result_layout, self._result_layout
        cublasLt.matmul_algo_get_heuristic(
            handle, self._descriptor, *layouts, preference, 1, self._heuristic_result.ptr, algorithm_count.ctypes.data
        )
        self.is_supported = bool(algorithm_count[0])

    def _set_descriptor_attribute(self, attribute: int, value: np.generic) -> None:
        _set_attribute(cublasLt.matmul_desc_set_attribute, self._descriptor, attribute, value)

    def _create_layout(
        self, matrix: MatrixLayout, dtype: np.dtype, batch_count: int, transpose_attribute: int | None
    ) -> int:
        size = matrix.columns, matrix.rows, matrix.row_stride
        if matrix.column_stride != 1 and transpose_attribute is not None:
            size = matrix.rows, matrix.columns, matrix.column_stride
            self._set_descriptor_attribute(transpose_attribute, np.int32(cublas.Operation.T))
        layout = cublasLt.matrix_layout_create(_DATA_TYPES[dtype], *size)
        weakref.finalize(self, cublasLt.matrix_layout_destroy, layout)
        setter, attributes = cublasLt.matrix_layout_set_attribute, cublasLt.MatrixLayoutAttribute
        _set_attribute(setter, layout, attributes.BATCH_COUNT, np.int32(batch_count))
        _set_attribute(setter, layout, attributes.STRIDED_BATCH_OFFSET, np.int64(matrix.batch_stride))
        return layout

    def __call__(self, addresses: Sequence[int]) -> None:
        left, right, result, *bias = addresses
        if bias:
            self._set_descriptor_attribute(_Attribute.BIAS_POINTER, np.uint64(bias[0]))
        one = _ONE_AND_ZERO.ctypes.data
        cublasLt.matmul(
            self._handle,
            self._descriptor,
            one,
            *(right, self._right_layout, left, self._left_layout),
            one + 4,
            *(result, self._result_layout, result, self._result_layout),
            self._heuristic_result.ptr,  # The algorithm is the struct's first field.
            self._workspace.ptr,
            self._workspace_size,
            cupy.cuda.get_current_stream().ptr,
        )
