"""Matrix multiplication and convolution, by cuBLASLt, cuDNN or a generated kernel."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from partita.ir import dims
from partita.ir.dims import Dim, Symbol
from partita.ir.dtypes import FLOAT32, FLOATS_16BIT
from partita_compiler.backend.kernel_signature import KernelSignature
from partita_compiler.backend.weight_cache import WeightView
from partita_compiler.ir import kernel_ops, scalars
from partita_compiler.ir.buffers import Buffer, InputBuffer, OutputBuffer, WeightBuffer
from partita_compiler.ir.kernel_ops import LoopNest, MatmulOp, Store
from partita_compiler.ir.scalars import Accumulator, Apply, Read, Rewriter, Scalar
from partita_compiler.ir.tensors import Axes, drop_unit_axes, get_extent, get_extents, get_indices, linearize_index
from partita_compiler.passes.loop_transforms import collapse_axes, simplify_loop_nest
from partita_cuda.codegen.writer import DimEvaluator, Kernel
from partita_cuda.gpu import ConvolutionProblem, Gpu, LibraryRoutine, MatmulProblem, MatrixLayout
from partita_cuda.kernels.gemm import FlatGemm, SkinnyGemmKernel, TiledGemmKernel
from partita_cuda.kernels.loop_nest import LoopNestKernel
from partita_cuda.operations import Action, LibraryCall, Operation

MAX_SKINNY_ROWS = 32
# The multiply-add counts that amortize a library call, with and without tensor cores.
MIN_TENSOR_CORE_WORK = 1 << 25
MIN_MATMUL_WORK = 1 << 27
# In full float32 with channels last, cuDNN takes twice as long as the generated kernel.
MIN_CONVOLUTION_WORK = math.inf


@dataclass(frozen=True)
class GemmResources:
    gpu: Gpu
    allows_tf32: bool
    workspace: Buffer
    # Takes a weight, a packing key and a packing function, and returns a buffer with the packed weight.
    prepack_weight: Callable[[WeightBuffer, Hashable, Callable[[], np.ndarray]], Buffer]


def _strip_widening_cast(value: Scalar) -> Scalar:
    """Return the operand of `value` if that casts a 16-bit float, else `value`."""
    match value:
        case Apply("cast", (inner,)) if inner.dtype in FLOATS_16BIT:
            return inner
    return value


def _create_dense_read(buffer: Buffer, axes: Axes) -> Read:
    return Read(buffer, linearize_index(get_indices(axes), get_extents(axes)))


def _pack_weight(gemm: MatmulOp, resources: GemmResources) -> MatmulOp:
    """Pack a constant right operand with K contiguous, which suits both generated kernels and libraries."""
    axes, stored = (*gemm.batch, *gemm.columns, *gemm.reduction_axes), _strip_widening_cast(gemm.right)
    source = stored.operands[0] if isinstance(stored, Apply) and stored.function == "cast" else stored
    if not (view := WeightView.from_read(source, axes)):
        return gemm
    packing_key = view.layout, stored.dtype
    packed = resources.prepack_weight(view.buffer, packing_key, lambda: view.to_array().astype(stored.dtype, order="C"))
    return replace(gemm, right=scalars.make_cast(_create_dense_read(packed, axes), FLOAT32))


class GemmOperation(Operation):
    def __init__(self, gemm: MatmulOp, resources: GemmResources) -> None:
        self._resources, self._gemm = resources, _pack_weight(gemm, resources)
        gemm = self._gemm
        groups = [collapse_axes(a) for a in (gemm.batch, gemm.rows, gemm.columns, gemm.reduction_axes)]
        rewriter = Rewriter({axis: index for _, indices in groups for axis, index in indices.items()})
        expressions = kernel_ops.rewrite_expressions((gemm.left, gemm.right, gemm.store), rewriter)
        batch, row, column, reduction = (axis for axis, _ in groups)
        self._flat = flat = FlatGemm(batch, row, column, reduction, *expressions)
        self._dtype = _strip_widening_cast(gemm.right).dtype
        self._uses_tensor_cores = resources.allows_tf32 or self._dtype in FLOATS_16BIT

        rows, columns = get_extent(flat.row), get_extent(flat.column)
        self._skinny_kernels: list[Kernel] = []
        right_address = getattr(_strip_widening_cast(flat.right), "address", 0)
        is_k_contiguous = dims.get_coefficient(right_address, flat.reduction) == 1
        if is_k_contiguous and not dims.proves_nonnegative(rows - MAX_SKINNY_ROWS - 1):
            self._skinny_kernels = [SkinnyGemmKernel(flat, count) for count in (1, 4)]
        self._tiled_kernels = [TiledGemmKernel(flat, (64, 64), resources.workspace)]
        if gemm.convolution:
            width = 64 if isinstance(columns, int) and -columns % 128 >= 64 else 128
            self._tiled_kernels.append(TiledGemmKernel(flat, (128, width)))

        # A library call is preceded by copies of operands that it cannot address, and followed by the epilogue.
        self._copy_kernels: list[Kernel] = []
        self._epilogue_kernels: list[Kernel] = []
        self._operands = self._prepare_convolution_operands() if gemm.convolution else self._prepare_matmul_operands()
        self.buffers = [read.buffer for read in self._operands]
        self.library_sizes = KernelSignature(gemm).sizes
        self.kernels = [*self._skinny_kernels, *self._tiled_kernels, *self._copy_kernels, *self._epilogue_kernels]

    def prefers_library(self, evaluate_dim: DimEvaluator) -> bool:
        flat = self._flat
        work = evaluate_dim(dims.multiply_dims(get_extents((flat.batch, flat.row, flat.column, flat.reduction))))
        min_work = MIN_CONVOLUTION_WORK if self._gemm.convolution else MIN_MATMUL_WORK
        min_work = MIN_TENSOR_CORE_WORK if self._uses_tensor_cores else min_work
        return bool(self._operands) and work >= min_work and evaluate_dim(get_extent(flat.row)) > 4

    def plan_library_actions(self, evaluate_dim: DimEvaluator) -> Sequence[Action]:
        plan = self._plan_convolution if self._gemm.convolution else self._plan_matmul
        routine = plan(evaluate_dim)
        return [*self._copy_kernels, LibraryCall(routine, self._operands), *self._epilogue_kernels] if routine else ()

    def select_actions(self, evaluate_dim: DimEvaluator) -> Sequence[Action]:
        rows = evaluate_dim(get_extent(self._flat.row))
        if self._skinny_kernels and rows <= MAX_SKINNY_ROWS:
            return [self._skinny_kernels[rows > 1]]
        fills_gpu = self._tiled_kernels[-1].count_tiles(evaluate_dim) >= 1.4 * self._resources.gpu.multiprocessor_count
        return [self._tiled_kernels[-1 if fills_gpu else 0]]

    def _add_copy_kernel(self, value: Scalar, axes: Axes) -> Read:
        copy, read = kernel_ops.materialize_expression(value, drop_unit_axes(axes))
        self._copy_kernels.append(LoopNestKernel(simplify_loop_nest(copy)))
        return read

    def _add_epilogue_kernel(self, axes: Axes, store: Store) -> Read:
        sums = _create_dense_read(Buffer(FLOAT32, dims.multiply_dims(get_extents(axes))), axes)
        value = Rewriter(change=lambda node: sums if node is Accumulator() else node)(store.value)
        epilogue = LoopNest(drop_unit_axes(axes), (Store(store.target, value),))
        self._epilogue_kernels.append(LoopNestKernel(simplify_loop_nest(epilogue)))
        return sums

    def _prepare_matmul_operands(self) -> list[Read]:
        flat = self._flat
        left, right = _strip_widening_cast(flat.left), _strip_widening_cast(flat.right)
        if left.dtype != right.dtype:
            return []
        operands: list[Any] = [
            value if _is_library_matrix(value, axes) else self._add_copy_kernel(value, axes)
            for value, axes in (
                (left, (flat.batch, flat.row, flat.reduction)),
                (right, (flat.batch, flat.column, flat.reduction)),
            )
        ]
        axes, target = (flat.batch, flat.row, flat.column), flat.store.target
        # A graph captures the addresses passed to a library, so they cannot be the caller's, which change.
        if type(target.buffer) is Buffer and _zero_unit_axes(target, axes) is _create_dense_read(target.buffer, axes):
            match flat.store.value:
                case Accumulator():
                    return [*operands, target]
                case Apply("add", (Accumulator(), Read() as bias) | (Read() as bias, Accumulator())):
                    if isinstance(bias.buffer, WeightBuffer) and bias.address == flat.column.dim:
                        return [*operands, target, bias]
        return [*operands, self._add_epilogue_kernel(axes, flat.store)]

    def _plan_matmul(self, evaluate_dim: DimEvaluator) -> LibraryRoutine | None:
        flat = self._flat

        def get_layout(read: Read, rows: Symbol, columns: Symbol) -> MatrixLayout:
            height, width = evaluate_dim(get_extent(rows)), evaluate_dim(get_extent(columns))
            strides = [evaluate_dim(dims.get_coefficient(read.address, a) or 0) for a in (rows, columns, flat.batch)]
            return MatrixLayout(height, width, strides[0] or width, strides[1] or height, strides[2])

        left, right, _, *bias = self._operands
        layouts = (get_layout(left, flat.row, flat.reduction), get_layout(right, flat.reduction, flat.column))
        batch_count, resources = evaluate_dim(get_extent(flat.batch)), self._resources
        problem = MatmulProblem(self._dtype, batch_count, *layouts, bool(bias), resources.allows_tf32)
        return resources.gpu.plan_matmul(problem)

    def _prepare_convolution_operands(self) -> list[Read]:
        gemm, geometry = self._gemm, self._gemm.convolution
        assert geometry is not None
        x, filters = _strip_widening_cast(geometry.input), _strip_widening_cast(gemm.right)
        filter_axes = (*gemm.batch, *gemm.columns, *gemm.reduction_axes)
        if not isinstance(filters, Read) or filters is not _create_dense_read(filters.buffer, filter_axes):
            return []
        if x.dtype != filters.dtype or isinstance(filters.buffer, InputBuffer) or len(geometry.windows) > 3:
            return []
        batch, channels, *spatial_axes = geometry.axes
        axes = batch, *spatial_axes, channels
        if not (isinstance(x, Read) and type(x.buffer) is Buffer and x is _create_dense_read(x.buffer, axes)):
            x = self._add_copy_kernel(x, axes)
        result_axes = (*gemm.rows, *gemm.batch, *gemm.columns)
        return [x, filters, self._add_epilogue_kernel(result_axes, gemm.store)]

    def _plan_convolution(self, evaluate_dim: DimEvaluator) -> LibraryRoutine | None:
        geometry, flat = self._gemm.convolution, self._flat
        assert geometry is not None
        batch, channels = map(evaluate_dim, get_extents(geometry.axes[:2]))
        groups = evaluate_dim(get_extent(flat.batch))
        filters = groups * evaluate_dim(get_extent(flat.column))

        def evaluate_spatial_sizes(values: Iterable[Dim], neutral: int = 1) -> tuple[int, ...]:
            sizes = list(map(evaluate_dim, values))
            return (*[neutral] * (2 - len(sizes)), *sizes)

        windows = geometry.windows
        problem = ConvolutionProblem(
            self._dtype,
            input_shape=(batch, channels, *evaluate_spatial_sizes(w.size for w in windows)),
            filter_shape=(filters, channels // groups, *evaluate_spatial_sizes(w.kernel_size for w in windows)),
            output_shape=(batch, filters, *evaluate_spatial_sizes(w.output for w in windows)),
            pad_begin=evaluate_spatial_sizes((w.pad_begin for w in windows), neutral=0),
            pad_end=evaluate_spatial_sizes((w.pad_end for w in windows), neutral=0),
            strides=evaluate_spatial_sizes(w.stride for w in windows),
            dilations=evaluate_spatial_sizes(w.dilation for w in windows),
            allows_tf32=self._resources.allows_tf32,
        )
        return self._resources.gpu.plan_convolution(problem)


def _zero_unit_axes(read: Read, axes: Axes) -> Scalar:
    """Substitute index 0 for each axis of extent 1."""
    return Rewriter(dict(zip(axes, get_indices(axes), strict=True)))(read)


def _is_library_matrix(value: Any, axes: Axes) -> bool:
    """Return whether a library can read `value` in place. Libraries assume the alignment of a buffer's start."""
    if not kernel_ops.is_strided(value, axes) or isinstance(value.buffer, InputBuffer | OutputBuffer):
        return False
    batch, *strides = (dims.get_coefficient(value.address, axis) or 0 for axis in axes)
    start: Dim = dims.substitute_symbols(value.address, dict.fromkeys(axes, 0))
    pitches = zip(strides, strides[::-1], get_extents(axes[1:]), strict=True)
    is_dense = any(unit == 1 and dims.proves_nonnegative(pitch - size) for unit, pitch, size in pitches)
    return start == 0 and is_dense and dims.proves_nonnegative(batch)
