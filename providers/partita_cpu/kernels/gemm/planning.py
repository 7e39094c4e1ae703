"""Select the microkernel for a matmul, and bring the operands into the form that `Gemm` reads."""

from collections.abc import Callable
from functools import partial

import numpy as np

from partita.ir import dims
from partita.ir.dims import Dim, Symbol
from partita.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from partita_compiler.backend.weight_cache import WeightView
from partita_compiler.ir import kernel_ops, scalars
from partita_compiler.ir.kernel_ops import MatmulOp
from partita_compiler.ir.scalars import Apply, Branch, Literal, Read, Rewriter, Scalar
from partita_compiler.ir.tensors import Axes, drop_unit_axes, get_extent, get_extents, make_axes
from partita_compiler.passes.loop_transforms import collapse_axes, merge_axes, simplify_loop_nest
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.base import Kernel, PrepackFunction
from partita_cpu.kernels.gemm.blocked import Gemm
from partita_cpu.kernels.gemm.paired import PairedGemm, can_pair
from partita_cpu.kernels.gemm.paired_weights import compute_pairing_metadata
from partita_cpu.kernels.loops.loop_nest import LoopNestKernel
from partita_cpu.kernels.microkernels.base import DenseMicrokernel
from partita_cpu.kernels.microkernels.floats import FLOAT32_MICROKERNEL
from partita_cpu.kernels.microkernels.packing import pack_panels_losslessly
from partita_cpu.kernels.microkernels.paired import PairedMicrokernel


def build_gemm_kernels(
    matmul: MatmulOp, target: Target, prepack: PrepackFunction, allows_pairing: bool = True
) -> list[Kernel]:
    kernels: list[Kernel] = []
    left, bounds_checks = split_padding(matmul.left)
    microkernel: DenseMicrokernel = FLOAT32_MICROKERNEL
    if view := _get_weight_view(matmul):
        stored_left, stored_right = map(scalars.strip_upcast, (left, matmul.right))
        left = stored_left if stored_left.dtype == stored_right.dtype == BFLOAT16 else left
        microkernel = DenseMicrokernel.get_entry(target, left.dtype, stored_right.dtype)
    k_axes, (left, checks) = merge_axes(matmul.reduction_axes, (left, tuple(map(scalars.Index, bounds_checks))))
    bounds_checks = [check.index for check in checks]
    if not _can_skip_left_copy(left, k_axes[-1], bounds_checks, microkernel):
        row_axes = [axis for axis in (*matmul.batch, *matmul.rows) if axis in matmul.left.symbols]
        converted = scalars.make_cast(matmul.left, microkernel.packed_left_dtype)
        left = append_copy_kernel(kernels, converted, (*row_axes, *matmul.reduction_axes))
        (k_axes, left), bounds_checks = merge_axes(matmul.reduction_axes, left), []

    (batch, row, column, segment), rewriter = collapse_gemm_axes(matmul, k_axes[:-1])
    vector_count = microkernel.choose_vector_count(target, get_extent(column))
    width = vector_count * microkernel.get_lanes(target)
    left, store = kernel_ops.rewrite_expressions((left, matmul.store), rewriter)
    fields = batch, row, column, segment, k_axes[-1], left, tuple(map(rewriter.rewrite_index, bounds_checks))
    if not view:
        copy = _pack_at_run_time(kernels, matmul, column, rewriter.rewrite_index, width)
        return [*kernels, Gemm(*fields, copy.buffer, vector_count, store, microkernel)]

    axis_groups = matmul.batch, matmul.reduction_axes, matmul.columns
    shape = tuple(int(dims.multiply_dims(get_extents(axes))) for axes in axis_groups)
    key = view.layout, shape, width, microkernel
    panels = prepack(view.buffer, key, partial(_pack_weight, view, shape, width, microkernel, target))
    if microkernel == FLOAT32_MICROKERNEL and panels.dtype != FLOAT32:
        microkernel = DenseMicrokernel.get_entry(target, FLOAT32, panels.dtype)
    gemm = Gemm(*fields, panels, vector_count, store, microkernel)
    if not (allows_pairing and can_pair(shape, left, k_axes[-1], vector_count, target)):
        return [*kernels, gemm]
    metadata = prepack(view.buffer, (key, "pairing"), partial(compute_pairing_metadata, panels.data, target))
    paired = PairedMicrokernel.get_entry(target, FLOAT32, panels.dtype)
    return [*kernels, PairedGemm(gemm, paired, metadata) if metadata.size else gemm]


def append_copy_kernel(kernels: list[Kernel], value: Scalar, axes: Axes) -> Read:
    """Append a kernel that stores `value` contiguously over `axes`, and return a read of the copy."""
    loop_nest, read = kernel_ops.materialize_expression(value, axes)
    kernels.append(LoopNestKernel(simplify_loop_nest(loop_nest)))
    return read


def collapse_gemm_axes(matmul: MatmulOp, segment_axes: Axes) -> tuple[list[Symbol], Rewriter]:
    """Return one axis each for the batch, rows, columns and segments, and the rewriter that substitutes them."""
    collapsed = [collapse_axes(axes) for axes in (matmul.batch, matmul.rows, matmul.columns, segment_axes)]
    rewriter = Rewriter({axis: index for _, indices in collapsed for axis, index in indices.items()})
    return [axis for axis, _ in collapsed], rewriter


def split_padding(left: Scalar) -> tuple[Scalar, list[Dim]]:
    """Return `left` without its zero padding, and the bounds checks that select the padding."""
    bounds_checks = []
    while isinstance(left, Branch) and isinstance(left.if_false, Literal) and left.if_false.value == 0:
        bounds_checks.append(left.test)
        left = left.if_true
    return left, bounds_checks


def _can_skip_left_copy(left: Scalar, k: Symbol, bounds_checks: list[Dim], microkernel: DenseMicrokernel) -> bool:
    if not isinstance(left, Read) or left.children or left.dtype != microkernel.packed_left_dtype:
        return False
    stride = dims.get_coefficient(left.address, k)
    if bounds_checks or microkernel.k_group > 1:
        # The zeros that replace padding are contiguous, and replace a whole segment.
        return stride == 1 and not any(k in dims.get_symbols(check) for check in bounds_checks)
    return stride is not None and all(symbol.extent is None for symbol in dims.get_symbols(stride))


def _get_weight_view(matmul: MatmulOp) -> WeightView | None:
    """Return the weight that the right operand reads, possibly through an upcast or a round trip to bfloat16."""
    stored = scalars.strip_upcast(matmul.right)
    match stored:
        case Apply("cast", (source,)) if (source.dtype, stored.dtype) == (FLOAT32, BFLOAT16):
            stored = source
    return WeightView.from_read(stored, (*matmul.batch, *matmul.reduction_axes, *matmul.columns))


def _pack_weight(
    view: WeightView, shape: tuple[int, ...], width: int, microkernel: DenseMicrokernel, target: Target
) -> np.ndarray:
    matrix = view.to_array().reshape(shape)
    if microkernel != FLOAT32_MICROKERNEL:
        return microkernel.pack_weights(matrix, width)
    return pack_panels_losslessly(matrix, width, [BFLOAT16, FLOAT16] if target.converts_float16 else [BFLOAT16])


def _pack_at_run_time(
    kernels: list[Kernel], matmul: MatmulOp, column: Symbol, collapse_index: Callable[[Dim], Dim], width: int
) -> Read:
    column_count = get_extent(column)
    panel, lane = make_axes((dims.ceil_divide(column_count, width), width))
    index = (0 if panel.extent == 1 else panel.dim) * width + lane.dim
    indices = {axis: dims.substitute_symbols(collapse_index(axis.dim), {column: index}) for axis in matmul.columns}
    value = scalars.make_bounds_check([(index, column_count)], Rewriter(indices)(matmul.right), 0)
    return append_copy_kernel(kernels, value, drop_unit_axes((*matmul.batch, panel, *matmul.reduction_axes, lane)))
