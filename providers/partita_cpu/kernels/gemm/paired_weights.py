"""The weight metadata of `PairedGemm`.

The rounding error of a paired sum is proportional to the norms of the row and the column. Each is scaled by a power of
two to elements of about `SCALED_MAGNITUDE`. `error_bounds.py` decides which weights and rows may be paired.
"""

import math
from typing import NamedTuple

import numpy as np

from partita.ir.dtypes import FLOAT32, FLOAT64
from partita_cpu.codegen.builder import FunctionBuilder, Pointer
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.gemm import error_bounds
from partita_cpu.kernels.microkernels.paired import PAIRING_PERIOD
from partita_cpu.runtime.memory import allocate_aligned

SCALED_MAGNITUDE = 2.0**-14  # Small enough that a sum does not overflow when its row's scale is undone.
_ERROR_AMPLIFICATION = 1.5  # A paired term is up to 2.5 times as large as a direct one, and there are a third fewer.


class MetadataOffsets(NamedTuple):
    """The offset of each array in the metadata. Each is padded with zeros to a multiple of the panel width."""

    scales: int  # For each column.
    inverse_scales: int
    corrections: int  # The sum of a scaled column's terms w0*w1.
    input_scales: int  # For each element of K, from `WeightStatistics`.
    signs: int  # The sign of the pair that starts at each element of K, or 0.
    coefficients: int  # For `emit_contract_check`.
    end: int

    @classmethod
    def from_shape(cls, k_size: int, column_count: int, width: int) -> "MetadataOffsets":
        lengths = [-(-count // width) * width for count in (0, *[column_count] * 3, *[k_size] * 2, width)]
        return cls(*np.cumsum(lengths).tolist())


def compute_pairing_metadata(panels: np.ndarray, target: Target) -> np.ndarray:
    """Return the metadata, or an empty array if the weights must not be paired."""
    _, panel_count, k_size, width, _ = panels.shape
    statistics = error_bounds.compute_weight_statistics(panels, k_size, target)
    if statistics is None:
        return np.empty(0, FLOAT32)
    is_nonzero = statistics.column_scales > 0
    exponents = np.rint(np.log2(np.where(is_nonzero, statistics.column_scales, 1) / SCALED_MAGNITUDE))
    pair_products = np.empty(panel_count * width)
    error_bounds.run_panel_kernel(_emit_pair_products, panels, target, pair_products)

    offsets = MetadataOffsets.from_shape(k_size, panel_count * width, width)
    metadata = allocate_aligned((offsets.end,), FLOAT32)
    metadata.fill(0)
    scales, inverse_scales, corrections, input_scales, signs, coefficients = np.split(metadata, offsets[1:-1])
    scales[:], inverse_scales[:] = 2**-exponents, 2**exponents * is_nonzero
    corrections[:] = pair_products * 4**-exponents
    input_scales[:k_size] = statistics.input_scales
    paired_length = k_size - k_size % PAIRING_PERIOD
    signs[0:paired_length:PAIRING_PERIOD], signs[3:paired_length:PAIRING_PERIOD] = 1, -1
    error_scale = _ERROR_AMPLIFICATION * error_bounds.get_rounding_factor(k_size) * math.sqrt(k_size)
    values = statistics.get_coefficients(k_size, error_scale)
    coefficients[: len(values)] = values
    return metadata


def _emit_pair_products(builder: FunctionBuilder, panel: error_bounds.Panel, results: Pointer) -> None:
    """Sum each column's products of paired weights, with alternating signs."""
    accumulator = builder.new_variable(0, FLOAT64, panel.width)
    with builder.emit_for(0, panel.k_size - panel.k_size % PAIRING_PERIOD, PAIRING_PERIOD // 2) as row:
        first, second = (panel.load_row(row + offset, FLOAT64) for offset in (0, 1))
        accumulator.value = -builder.fma(first, second, accumulator.value)
    results.store(panel.first_column, accumulator.value)
