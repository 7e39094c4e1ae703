"""Apply the check of `error_bounds.py` to the patches of a Winograd convolution."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from partita.ir.dtypes import FLOAT32
from partita_cpu.codegen import functions
from partita_cpu.codegen.builder import Pointer, Value
from partita_cpu.kernels.convolution.toom_cook import Transform
from partita_cpu.kernels.gemm.error_bounds import THRESHOLDS, WeightStatistics, emit_contract_check, get_rounding_factor

_TYPICAL_DENSITY = 0.25  # The effective fraction of nonzero inputs in a window.
# By the number of transformed axes: how far real inputs fall short of uniform ones of that density.
# A window in the corner of an image, where most taps are padding, is the worst case.
_PLANNING_MARGINS = {1: 1.5, 2: 10.0}
_POINTS_PER_LOOP = 4  # Each point needs two accumulator registers.

ChannelLoopBody = Callable[[Value, Value | None, list[Value]], None]  # Takes the channel, the mask and the inputs.


def _get_error_gains(transforms: Sequence[Transform]) -> np.ndarray:
    """Return how each point's squared filter norm adds to each output's squared error."""
    return functools.reduce(np.kron, (transform.get_error_gains() for transform in transforms))


def is_usually_accepted(transforms: Sequence[Transform], statistics: WeightStatistics) -> bool:
    """Estimate whether most patches of ordinary inputs pass the check. It affects only speed."""
    channel_count, tap_count = len(statistics.input_scales), math.prod(t.tap_count for t in transforms)
    term_count = channel_count * tap_count
    filter_matrix = functools.reduce(np.kron, (t.compute_filter_matrix() for t in transforms))
    squared_norms = channel_count * np.square(filter_matrix).sum(1, keepdims=True)
    # Each input point has norm 1.
    magnitude_sum = math.sqrt(_TYPICAL_DENSITY * term_count * tap_count)
    lower_bounds = np.multiply(THRESHOLDS, magnitude_sum) - statistics.deficits * tap_count**0.5
    margin = _PLANNING_MARGINS[sum(transform.output_count > 1 for transform in transforms)]
    error_bound = compute_error_scale(transforms, squared_norms, channel_count)
    return bool(term_count * lower_bounds.max() >= margin * error_bound)


def compute_error_scale(transforms: Sequence[Transform], squared_norms: np.ndarray, channel_count: int) -> float:
    """Return the worst output's error over 2^-24 times the largest norm of an input point.

    `squared_norms` has, by point and column, those of the normalized and transformed filters.
    """
    squared_errors = np.einsum("op,pc->oc", _get_error_gains(transforms), squared_norms)
    return get_rounding_factor(channel_count) * math.sqrt(squared_errors.max())


def emit_patch_check(
    transforms: Sequence[Transform],
    sources: Sequence[Pointer],
    emit_channel_loop: Callable[[Sequence[Pointer], ChannelLoopBody], None],
    input_scales: Pointer,
    coefficients: Pointer,
) -> Value:
    """Return whether all outputs of a patch meet the contract. `sources` are its input points."""
    builder = input_scales.builder
    lanes = builder.target.lanes
    # For each point, the sum of magnitudes and the sum of squares, by lane.
    accumulators = [[builder.new_variable(0, FLOAT32, lanes) for _ in range(2)] for _ in sources]

    def accumulate_points(first_point: int, channel: Value, mask: Value | None, values: list[Value]) -> None:
        scale = input_scales.load(channel, lanes, mask)
        for value, (magnitude_sum, square_sum) in zip(values, accumulators[first_point:], strict=False):
            scaled = builder.call_intrinsic("fabs", value) * scale
            magnitude_sum.value += scaled
            square_sum.value = builder.fma(scaled, scaled, square_sum.value)

    for first_point in range(0, len(sources), _POINTS_PER_LOOP):
        group = sources[first_point : first_point + _POINTS_PER_LOOP]
        emit_channel_loop(group, functools.partial(accumulate_points, first_point))
    magnitude_sums, square_sums = (
        functions.sum_each_vector([accumulator.value for accumulator in column])
        for column in zip(*accumulators, strict=True)
    )
    window_sums = _sum_windows(magnitude_sums, transforms), _sum_windows(square_sums, transforms)
    is_accepted = emit_contract_check(coefficients, *window_sums, functions.reduce_lanes("max", square_sums))
    return ~(~is_accepted).reduce_or()


def _sum_windows(values: Value, transforms: Sequence[Transform]) -> Value:
    """Sum the values of a patch's points over each output's window, one axis at a time."""
    shape = [transform.point_count for transform in transforms]
    for axis, transform in enumerate(transforms):
        lane_indices = np.arange(math.prod(shape)).reshape(shape)
        windows = (range(tap, tap + transform.output_count) for tap in range(transform.tap_count))
        shuffle_masks = (lane_indices.take(window, axis).ravel().tolist() for window in windows)
        terms = [values.shuffle(values, indices) for indices in shuffle_masks]
        values, shape[axis] = functools.reduce(operator.add, terms), transform.output_count
    return values
