"""Select a Winograd plan for a convolution if the cost model favours one, and transform the filters."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from partita.ir import dims
from partita.ir.dtypes import FLOAT32
from partita.operators.geometry.windows import Window
from partita_compiler.backend.weight_cache import WeightView
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.kernel_ops import MatmulOp
from partita_compiler.ir.scalars import Read, strip_upcast
from partita_compiler.ir.tensors import Axes, SizeEstimator, get_extent, make_axes
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.base import Kernel, PrepackedBuffer, PrepackFunction
from partita_cpu.kernels.convolution.toom_cook import POINT_COUNTS, Transform
from partita_cpu.kernels.convolution.winograd import SCRATCH_ELEMENTS, Winograd
from partita_cpu.kernels.convolution.winograd_check import compute_error_scale, is_usually_accepted
from partita_cpu.kernels.convolution.winograd_inputs import CACHE_LINE_ELEMENTS, Patches, WinogradInputs
from partita_cpu.kernels.gemm.blocked import Gemm
from partita_cpu.kernels.gemm.error_bounds import WeightStatistics, compute_weight_statistics
from partita_cpu.kernels.gemm.planning import build_gemm_kernels
from partita_cpu.kernels.microkernels.floats import FLOAT32_MICROKERNEL
from partita_cpu.runtime.abi import ZERO_COUNT
from partita_cpu.runtime.memory import allocate_aligned

_MAX_POINTS = {1: 10, 2: 6}  # Along each transformed axis, by the number of such axes.
_MAX_PATCH_POINTS = 36  # Bounds registers and compile time.
_MIN_CHANNELS = 16
_FUSED_TILES = 3  # Tiles per block, whose inputs and sums should stay in L1 and L2 cache.
_MAX_TRANSFORMED_ELEMENTS = 8 << 20  # In the output of `WinogradInputs`.
_MAX_CACHED_WEIGHTS = 160 << 10  # Elements that stay in L2 cache from one block to the next.

# Costs, in vector multiply-adds.
_MEMORY_LOAD_COST = 1.8  # Per weight element, assumed to be evicted since the previous call.
_L3_LOAD_COST = 0.4  # Per element.
_TRANSFORM_COST = 9  # Per vector and point, for either transform.
_CHECK_COST = 3  # Per input vector and point.
_TILE_SETUP_COST = 6  # Per accumulator.
_MAX_COST_RATIO = 0.85  # Relative to direct convolution.


@dataclass(frozen=True)
class _Plan:
    patches: Patches
    block_size: int
    is_fused: bool
    cost: float


def build_winograd_kernels(
    matmul: MatmulOp, target: Target, prepack: PrepackFunction, estimate: SizeEstimator
) -> list[Kernel]:
    """Return the kernels, or an empty list if direct convolution is preferable."""
    convolution = matmul.convolution
    if not convolution or matmul.batch or len(matmul.columns) != 1:
        return []
    source, windows, (column,) = convolution.input, tuple(convolution.windows), matmul.columns
    view = WeightView.from_read(strip_upcast(matmul.right), (*matmul.reduction_axes, column))
    channel = convolution.axes[1]
    if not (view and isinstance(source, Read) and not source.children and source.dtype == FLOAT32):
        return []
    channels, columns = view.layout[1][-2:]
    if channel.extent != channels or not _MIN_CHANNELS <= channels <= ZERO_COUNT:
        return []
    if dims.get_coefficient(source.address, channel) != 1 or any(w.stride > 1 for w in windows):
        return []

    # A dynamic batch is planned as one image, for which the larger transformed filters cost the most.
    batch = get_extent(convolution.axes[0])
    image_count = batch if isinstance(batch, int) else 1
    vector_count = FLOAT32_MICROKERNEL.choose_vector_count(target, columns)
    width = vector_count * target.lanes
    padded = -(-columns // width) * width
    plans: list[_Plan] = []
    for transforms in _list_transforms(windows):
        patches = Patches(convolution.axes, source, windows, transforms)
        count = image_count * estimate(dims.multiply_dims(patches.counts))
        plans += _list_plans(patches, count, padded, vector_count, target)
    weights = math.prod(window.kernel_size for window in windows) * channels * padded
    rows = image_count * estimate(dims.multiply_dims(window.output for window in windows))
    direct_cost = _combine_costs(rows * weights / target.lanes, weights * _MEMORY_LOAD_COST)
    plans = [plan for plan in plans if plan.cost <= _MAX_COST_RATIO * direct_cost]
    if not plans:
        return []

    *copies, direct = build_gemm_kernels(matmul, target, prepack, allows_pairing=False)
    assert isinstance(direct, Gemm) and isinstance(direct.panels, PrepackedBuffer)
    statistics = compute_weight_statistics(direct.panels.data, channels, target)
    if copies or statistics is None:
        return []
    plans.sort(key=lambda plan: plan.cost)
    plan = next((p for p in plans if is_usually_accepted(p.patches.transforms, statistics)), None)
    if plan is None:
        return []

    patches = plan.patches
    transform_filters = functools.partial(_transform_filters, direct.panels.data, patches, statistics)
    panels = prepack(view.buffer, (view.layout, patches.transforms, width), transform_filters)
    buffer = None if plan.is_fused else Buffer(FLOAT32, patches.point_count * patches.point_stride + patches.count)
    outputs = _restore_unit_axes(matmul.rows, (batch, *(w.output for w in windows)))
    kernel = Winograd(patches, buffer, panels, vector_count, plan.block_size, outputs, column, matmul.store, direct)
    return [WinogradInputs(patches, panels, buffer), kernel] if buffer else [kernel]


def _restore_unit_axes(axes: Axes, shape: dims.Shape) -> Axes:
    """Insert the axes of size 1 that a `MatmulOp` omits."""
    remaining = iter(axes)
    return tuple(make_axes((1,))[0] if size == 1 else next(remaining) for size in shape)


def _list_transforms(windows: Sequence[Window]) -> Iterator[tuple[Transform, ...]]:
    def list_axis_transforms(taps: int) -> list[Transform]:
        counts = [count for count in POINT_COUNTS if count > taps > 1]
        return [Transform(count - taps + 1, taps) for count in (taps, *counts)]

    for transforms in itertools.product(*(list_axis_transforms(window.kernel_size) for window in windows)):
        points = [transform.point_count for transform in transforms if transform.output_count > 1]
        is_accurate = points and max(points) <= _MAX_POINTS.get(len(points), 0)
        if is_accurate and math.prod(t.point_count for t in transforms) <= _MAX_PATCH_POINTS:
            yield transforms


def _list_plans(patches: Patches, count: int, columns: int, vector_count: int, target: Target) -> Iterator[_Plan]:
    """Yield a plan in which each task transforms its own inputs, and one with a separate input transform."""
    width, height = vector_count * target.lanes, FLOAT32_MICROKERNEL.get_tile_height(target, vector_count)
    points, k_size = patches.point_count, patches.channel_count
    weights, transformed = points * k_size * columns, count * points * patches.row_length
    point_cost = (k_size + _TILE_SETUP_COST + _TRANSFORM_COST) * columns
    point_cost += (_TRANSFORM_COST + _CHECK_COST) * patches.row_length
    work = count * points * point_cost / target.lanes
    for is_fused in (True, False):
        capacity = SCRATCH_ELEMENTS // points - 2 * CACHE_LINE_ELEMENTS
        tiles = capacity // (width + patches.row_length * is_fused) // height
        is_cached = weights <= _MAX_CACHED_WEIGHTS
        block_size = height * (min(tiles, _FUSED_TILES) if is_cached else tiles)
        if not block_size or not (is_fused or transformed <= _MAX_TRANSFORMED_ELEMENTS):
            continue
        # Threads that split the patches each read all the weights.
        passes = 0 if is_cached else max(-(-count // block_size), 1 + is_fused) - 1
        l3_traffic = passes * weights + (0 if is_fused else 2 * transformed)
        cost = _combine_costs(work, weights * _MEMORY_LOAD_COST) + l3_traffic * _L3_LOAD_COST
        yield _Plan(patches, block_size, is_fused, cost)


def _combine_costs(arithmetic: float, traffic: float) -> float:
    """Return the total cost, given that prefetching hides most of the smaller one."""
    return max(arithmetic, traffic) + 0.25 * min(arithmetic, traffic)


def _transform_filters(direct_panels: np.ndarray, patches: Patches, statistics: WeightStatistics) -> np.ndarray:
    """Return the header for the patch check, followed by the transformed panels."""
    transforms, channels = patches.transforms, patches.channel_count
    matrix = functools.reduce(np.kron, (t.compute_filter_matrix() for t in transforms)).astype(FLOAT32)
    _, panel_count, k_size, width, _ = direct_panels.shape
    shape = panel_count, patches.point_count, channels, width
    result = allocate_aligned((patches.header_length + math.prod(shape),), FLOAT32)
    header, panels = np.split(result, [patches.header_length])
    column_scales = np.where(statistics.column_scales, statistics.column_scales, 1).astype(FLOAT32)
    squared_norms = []
    per_panel = direct_panels[0], panels.reshape(shape), column_scales.reshape(-1, width)
    for source, panel, scales in zip(*per_panel, strict=True):
        taps = source.reshape(-1, channels, width).astype(FLOAT32, copy=False)
        with np.errstate(under="ignore"):
            # One matmul per channel is too small for BLAS to start threads, which would keep spinning.
            np.matmul(matrix, taps.swapaxes(0, 1), out=panel.swapaxes(0, 1))
            normalized = panel * np.outer(1 / statistics.input_scales, 1 / scales)
            squared_norms.append(np.einsum("pcw,pcw->pw", normalized, normalized))
    error_scale = compute_error_scale(transforms, np.hstack(squared_norms), channels)
    coefficients = statistics.get_coefficients(k_size, error_scale)
    header[:channels] = statistics.input_scales
    header[patches.row_length :][: len(coefficients)] = coefficients
    return result
