"""The check that keeps Winograd convolution and paired GEMM within the float32 error contract.

The contract allows an output an error of K * 2^-24 * sum(|w| * |x|) over its K terms. The error of a fast algorithm
instead grows with the Euclidean norms of the operands that it mixes. A tile is accepted only if a lower bound of the
allowance exceeds an upper bound of that error.

Weights are normalized by column and by input, and x is multiplied by its input's scale. For any
threshold t, the Cauchy-Schwarz inequality gives the lower bound

    sum(|w| * |x|) >= t * sum(|x|) - deficit(t) * norm(x),  deficit(t) = norm(max(t - |w|, 0))

which holds however the small weights and the large inputs align. The upper bound is in `get_rounding_factor`.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from partita.ir.dtypes import FLOAT32, FLOAT64, INT32
from partita_cpu.codegen import functions, jit
from partita_cpu.codegen.builder import FunctionBuilder, ModuleBuilder, Pointer, Value
from partita_cpu.codegen.target import Target

# The lower threshold gives the tighter bound for sparse inputs, the higher for dense inputs.
THRESHOLDS = (0.06, 0.28)
# Within these ranges, no intermediate of a fast algorithm or of the check overflows or underflows.
_MIN_COLUMN_SCALE, _MAX_COLUMN_SCALE = 2.0**-100, 2.0**40
_MIN_INPUT_SCALE = 2.0**-20
_MAX_SQUARED_NORM = 2.0**60
_FIXED_POINT_BITS = 6  # Below a column's scale.
_MAX_REPEAT_FRACTION = 0.25


@dataclass(frozen=True)
class WeightStatistics:
    column_scales: np.ndarray  # The root mean square of each column, padded to whole panels.
    input_scales: np.ndarray  # The root mean square over the normalized columns, for each input.
    deficits: np.ndarray  # For each threshold, the maximum over the columns.

    def get_coefficients(self, term_count: int, error_scale: float) -> np.ndarray:
        """Return the array that `emit_contract_check` reads.

        An output's error must be at most `error_scale` * 2^-24 times the norm of the operand.
        """
        return np.array([error_scale / term_count, *self.deficits], FLOAT32)


def get_rounding_factor(accumulation_length: int) -> float:
    """Return the error bound of a dot product, in units of 2^-24 * norm(left) * norm(right).

    Rounding errors are taken to be independent. Their standard deviation is about 0.3 for terms of
    mixed sign. It reaches 0.23 * sqrt(accumulation_length) for proportional operands, for which the
    lower bound is at least three times too small.
    """
    return max(2.0, math.sqrt(accumulation_length) / 5)


def emit_contract_check(
    coefficients: Pointer, magnitude_sum: Value, square_sum: Value, operand_square_sum: Value
) -> Value:
    """Return whether each output is within the contract. It is false for non-finite inputs.

    `magnitude_sum` and `square_sum` are over the scaled inputs of each output's own terms.
    `operand_square_sum` is the squared norm that the fast algorithm's error is proportional to.
    """
    builder = magnitude_sum.builder
    norm = builder.call_intrinsic("sqrt", square_sum)
    lower_bounds = (
        magnitude_sum * threshold - norm * coefficients[index] for index, threshold in enumerate(THRESHOLDS, 1)
    )
    error_bound = builder.call_intrinsic("sqrt", operand_square_sum) * coefficients[0]
    is_in_range = (operand_square_sum > 1 / _MAX_SQUARED_NORM) & (operand_square_sum < _MAX_SQUARED_NORM)
    return (functools.reduce(builder.maximum, lower_bounds) >= error_bound) & is_in_range


def compute_weight_statistics(panels: np.ndarray, input_count: int, target: Target) -> WeightStatistics | None:
    """Return the statistics of packed weights, or None if they need the direct algorithm.

    Rows of `panels` that are `input_count` apart multiply the same input channel.
    """
    _, panel_count, k_size, width, _ = panels.shape
    column_count = panel_count * width
    square_sums = np.empty(column_count)
    run_panel_kernel(_emit_column_squares, panels, target, square_sums)
    column_scales = np.sqrt(square_sums / k_size)
    is_nonzero = column_scales != 0
    scales = column_scales[is_nonzero]
    if not (scales.size and scales.min() >= _MIN_COLUMN_SCALE and scales.max() <= _MAX_COLUMN_SCALE):
        return None

    reciprocals, fixed_point_scales = np.zeros((2, column_count), FLOAT32)
    reciprocals[is_nonzero] = 1 / scales
    fixed_point_scales[is_nonzero] = 2.0 ** np.maximum(_FIXED_POINT_BITS - np.frexp(scales)[1], 0)
    row_squares = np.zeros((k_size, target.lanes), FLOAT32)
    fraction_counts, repeat_counts = np.empty((2, column_count), INT32)
    arrays = reciprocals, fixed_point_scales, row_squares, fraction_counts, repeat_counts
    run_panel_kernel(_emit_row_squares, panels, target, *arrays)
    # A direct sum of integer or fixed-point weights is often exact, and must stay so. Weights of
    # equal magnitude make rounding errors correlated.
    if not fraction_counts[is_nonzero].all() or repeat_counts.max() > _MAX_REPEAT_FRACTION * k_size:
        return None

    mean_squares = row_squares.sum(1).reshape(-1, input_count).mean(0) / scales.size
    input_scales = np.maximum(np.sqrt(mean_squares), _MIN_INPUT_SCALE)
    row_reciprocals = np.tile(1 / input_scales, k_size // input_count)
    squared_deficits = np.empty((len(THRESHOLDS), column_count), FLOAT32)
    run_panel_kernel(_emit_deficits, panels, target, reciprocals, row_reciprocals, *squared_deficits)
    deficits = np.sqrt(squared_deficits[:, is_nonzero].max(1))
    return WeightStatistics(column_scales, input_scales, deficits)


@dataclass(frozen=True)
class Panel:
    """One panel of packed weights, in a kernel that `run_panel_kernel` generates."""

    start: Pointer
    first_column: Value
    k_size: Value
    width: int

    def load_row(self, row: Value, dtype: np.dtype = FLOAT32) -> Value:
        return functions.emit_cast(self.start.load(row * self.width, self.width), FLOAT32).to(dtype)

    def load_columns(self, array: Pointer) -> Value:
        return array.load(self.first_column, self.width)


def run_panel_kernel(emit_panel: Callable[..., None], panels: np.ndarray, target: Target, *arrays: np.ndarray) -> None:
    """Run `emit_panel(builder, panel, *pointers)` on each panel, with a pointer to each array.

    Generated code is many times faster than NumPy here, which shortens a model's first run.
    """
    _, panel_count, k_size, width, _ = panels.shape
    array_dtypes = tuple(array.dtype for array in arrays)
    library = _load_panel_kernel(emit_panel, panels.dtype, width, array_dtypes, target)
    arguments = [panels.ctypes.data, panel_count, k_size, *(array.ctypes.data for array in arrays)]
    function_type = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))
    function_type(library.find_address("run"))(*arguments)


@functools.cache
def _load_panel_kernel(
    emit_panel: Callable[..., None], dtype: np.dtype, width: int, array_dtypes: Sequence[np.dtype], target: Target
) -> jit.Library:
    def build_module() -> ModuleBuilder:
        builder = FunctionBuilder(ModuleBuilder(target), "run", 3 + len(array_dtypes))
        panels, panel_count, k_size, *addresses = builder.parameters
        with builder.emit_for(0, panel_count) as index:
            start = builder.to_pointer(panels, dtype) + index * k_size * width
            pointers = map(builder.to_pointer, addresses, array_dtypes)
            emit_panel(builder, Panel(start, index * width, k_size, width), *pointers)
        return builder.module

    return jit.load_library(f"{emit_panel.__name__} {dtype} {width}", target, build_module)


def _emit_column_squares(builder: FunctionBuilder, panel: Panel, square_sums: Pointer) -> None:
    square_sum = builder.new_variable(0, FLOAT64, panel.width)
    with builder.emit_for(0, panel.k_size) as row:
        weights = panel.load_row(row, FLOAT64)
        square_sum.value = builder.fma(weights, weights, square_sum.value)
    square_sums.store(panel.first_column, square_sum.value)


def _emit_row_squares(
    builder: FunctionBuilder,
    panel: Panel,
    reciprocals: Pointer,
    fixed_point_scales: Pointer,
    row_squares: Pointer,
    fraction_counts: Pointer,
    repeat_counts: Pointer,
) -> None:
    """Also count each column's non-fixed-point weights, and those equal to the previous row's."""
    lanes, width = builder.target.lanes, panel.width
    reciprocal, fixed_point_scale = map(panel.load_columns, (reciprocals, fixed_point_scales))
    fraction_count, repeat_count = (builder.new_variable(0, INT32, width) for _ in range(2))
    previous = builder.new_variable(0, FLOAT32, width)
    with builder.emit_for(0, panel.k_size) as row:
        magnitudes = builder.call_intrinsic("fabs", panel.load_row(row))
        scaled = magnitudes * fixed_point_scale
        rounded = functions.emit_function("round", [scaled], FLOAT32)
        fraction_count.value += scaled.compare("ne", rounded).to(INT32)
        repeat_count.value += (magnitudes.compare("eq", previous.value) & (magnitudes > 0)).to(INT32)
        previous.value = magnitudes
        normalized = magnitudes * reciprocal
        squares = normalized * normalized
        vectors = (squares.shuffle(squares, range(n, n + lanes)) for n in range(0, width, lanes))
        row_squares.store(row * lanes, sum(vectors, row_squares.load(row * lanes, lanes)))
    fraction_counts.store(panel.first_column, fraction_count.value)
    repeat_counts.store(panel.first_column, repeat_count.value)


def _emit_deficits(
    builder: FunctionBuilder, panel: Panel, reciprocals: Pointer, row_reciprocals: Pointer, *squared_deficits: Pointer
) -> None:
    reciprocal = panel.load_columns(reciprocals)
    accumulators = [builder.new_variable(0, FLOAT32, panel.width) for _ in THRESHOLDS]
    with builder.emit_for(0, panel.k_size) as row:
        normalized = builder.call_intrinsic("fabs", panel.load_row(row)) * reciprocal
        normalized *= row_reciprocals[row]
        for threshold, accumulator in zip(THRESHOLDS, accumulators, strict=True):
            deficit = builder.maximum(threshold - normalized, 0)
            accumulator.value = builder.fma(deficit, deficit, accumulator.value)
    for result, accumulator in zip(squared_deficits, accumulators, strict=True):
        result.store(panel.first_column, accumulator.value)
