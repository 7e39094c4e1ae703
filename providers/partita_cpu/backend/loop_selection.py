"""Select the kernels for a loop nest."""

from partita.ir import dims
from partita.ir.dims import Symbol
from partita_compiler.ir import kernel_ops
from partita_compiler.ir.kernel_ops import LoopNest
from partita_compiler.ir.scalars import Reduce, Rewriter, Scalar
from partita_compiler.ir.tensors import SizeEstimator, get_extent, get_extents
from partita_compiler.passes.loop_transforms import simplify_loop_nest
from partita_cpu.codegen.emitter import count_gathers, count_strided_reads
from partita_cpu.kernels.base import Kernel
from partita_cpu.kernels.gemm.float64 import Float64Gemm
from partita_cpu.kernels.loops.loop_nest import (
    LoopNestKernel,
    find_reductions,
    get_loop_axes,
    has_conditional_reduction,
)
from partita_cpu.kernels.loops.rows import RowKernel
from partita_cpu.kernels.loops.sliding_window import WindowKernel
from partita_cpu.kernels.loops.transpose import InterleaveKernel, TransposeKernel

_SPLIT_COUNT = 32  # Parts of a long reduction.
_MIN_SPLIT_LENGTH = 16
_MIN_SPLIT_ELEMENTS = 1 << 16  # Fewer do not amortize a second kernel.
_MAX_UNPARALLELIZED_RESULTS = 16  # Too few results to distribute among threads.
_MAX_CACHED_RESULTS = 2048
_MIN_CHANNELS = 8


def select_loop_kernels(loop_nest: LoopNest, estimate_size: SizeEstimator) -> list[Kernel]:
    if loop_nests := _split_window_from_transpose(loop_nest, estimate_size):
        return [kernel for item in loop_nests for kernel in select_loop_kernels(item, estimate_size)]
    *partial, loop_nest = _split_reduction(loop_nest, estimate_size)
    specialized = (
        Float64Gemm.from_loop_nest(loop_nest)
        or WindowKernel.match_loop_nest(loop_nest)
        or RowKernel.match_loop_nest(loop_nest)
        or InterleaveKernel.match_loop_nest(loop_nest)
        or TransposeKernel.match_loop_nest(loop_nest, estimate_size)
    )
    return [*map(LoopNestKernel, partial), specialized or LoopNestKernel(loop_nest)]


def _split_window_from_transpose(loop_nest: LoopNest, estimate_size: SizeEstimator) -> list[LoopNest]:
    """Split a window whose input and output layouts differ into a window in the input's layout and a transpose."""
    windows = find_reductions(loop_nest)
    if len(windows) != 1 or not loop_nest.axes or not (window := windows[0]).symbols >= set(loop_nest.axes):
        return []
    if has_conditional_reduction(loop_nest) or not all(
        count_gathers([window], a) for a in (loop_nest.axes[-1], *window.axes)
    ):
        return []
    wide = (axis for axis in loop_nest.axes if estimate_size(get_extent(axis)) >= _MIN_CHANNELS)
    if not (channel := next((a for a in wide if not count_strided_reads([window], a)), None)):
        return []
    producer, read = kernel_ops.materialize_expression(
        window, (*(a for a in loop_nest.axes if a is not channel), channel)
    )
    consumer = kernel_ops.rewrite_expressions(loop_nest, Rewriter(change=lambda node: read if node is window else node))
    return [producer, simplify_loop_nest(consumer)]


def _split_reduction(loop_nest: LoopNest, estimate_size: SizeEstimator) -> list[LoopNest]:
    """Reduce parts of a long axis in parallel first, if the results alone give threads too little work.

    That includes adjacent results, as in a mean over pixels with channels last: distributing those would make every
    thread stride through the whole input.
    """
    if has_conditional_reduction(loop_nest):
        return [loop_nest]
    stages = []

    def split_node(node: Scalar) -> Scalar:
        if not isinstance(node, Reduce):
            return node
        loops = get_loop_axes(node)
        free_axes = tuple(axis for axis in loop_nest.axes if axis in loops)
        results, terms = (estimate_size(dims.multiply_dims(get_extents(axes))) for axes in (free_axes, node.axes))
        longest_axis = max(node.axes, key=lambda axis: estimate_size(get_extent(axis)))
        is_strided = all(count_strided_reads([node.body], axis) for axis in node.axes)
        if (
            len(free_axes) < len(loops)
            or results > (_MAX_CACHED_RESULTS if is_strided else _MAX_UNPARALLELIZED_RESULTS)
            or results * terms < _MIN_SPLIT_ELEMENTS
            or estimate_size(get_extent(longest_axis)) < _SPLIT_COUNT * _MIN_SPLIT_LENGTH
        ):
            return node
        stage = Symbol("i", extent=_SPLIT_COUNT)
        start, end = ((stage.dim + k) * get_extent(longest_axis) // _SPLIT_COUNT for k in (0, 1))
        inner_axis = Symbol("i", extent=end - start)
        axes = tuple(inner_axis if axis is longest_axis else axis for axis in node.axes)
        partial = Reduce(node.function, axes, Rewriter({longest_axis: start + inner_axis.dim})(node.body))
        producer, read = kernel_ops.materialize_expression(partial, (stage, *free_axes))
        stages.append(producer)
        return Reduce(node.function, (stage,), read)

    consumer = kernel_ops.rewrite_expressions(loop_nest, Rewriter(change=split_node))
    return [*stages, consumer]
