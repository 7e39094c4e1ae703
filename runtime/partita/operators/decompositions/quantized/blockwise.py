"""Operators on low-bit weights with one scale per block.

A constant matrix is dequantized once, at load, unless a provider supports the node directly. An embedding table stays
packed, and only the gathered rows are dequantized.
"""

import ml_dtypes
import numpy as np

from partita.ir import dtypes
from partita.ir.dims import ceil_divide, may_equal, multiply_dims
from partita.ir.graph import Value
from partita.operators.decompositions.builder import MICROSOFT, Builder, decomposition
from partita.operators.decompositions.constant_evaluation import select_builder
from partita.operators.decompositions.validation import check_positive, reject_options
from partita.operators.geometry.shape_ops import normalize_axis

# The 16 values of each bitsandbytes format, by `quant_type`.
_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_FP4 = np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])
_NF4 = np.array([
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
])  # fmt: skip
_CODEBOOKS = {0: _FP4, 1: _NF4}

_UINT8 = np.dtype(np.uint8)
_INT4_DTYPES = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)


def _make_unpack_table(bits: int) -> np.ndarray:
    """Return the quantized values that each of the 256 bytes packs, least significant first."""
    if bits not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8, not {bits}")
    return np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1


def _unpack_bytes(g: Builder, packed: Value, table: np.ndarray) -> Value:
    """Replace each byte with its row of `table`, along the last axis, as float32."""
    if packed.dtype != _UINT8:
        raise ValueError(f"packed data must be uint8, but is {packed.info}")
    rows = g.Gather(table.astype(np.float32), g.cast_to(packed, dtypes.INT32))
    return g.reshape_to(rows, g.Shape(packed, end=-1), g.Mul(g.get_size(packed, -1), table.shape[1]))


def _check_block_size(block_size: int) -> None:
    if block_size < 16 or block_size & (block_size - 1):
        raise ValueError(f"block_size must be a power of two and at least 16, not {block_size}")


def _to_matrix(g: Builder, name: str, x: Value, rows: int, columns: int) -> Value:
    """Reshape `x`, checking only the element count, because exporters write these operands with different ranks."""
    if x.shape is not None and not may_equal(multiply_dims(x.shape), rows * columns):
        raise ValueError(f"{name} must have {rows} x {columns} elements, but is {x.info}")
    return g.reshape_to(x, rows, columns)


def is_input_quantized(accuracy_level: int, dtype: np.dtype | None, k: int, block_size: int) -> bool:
    """Return whether `A` is rounded to int8. `accuracy_level` is the minimum precision for `A`; 4 means int8."""
    return accuracy_level == 4 and dtype == dtypes.FLOAT32 and k % block_size == 0


def _round_to_int8(g: Builder, a: Value, blocks: int, block_size: int) -> Value:
    """Round each block to multiples of absmax / 127. A block with a non-finite element becomes NaN."""
    parts, limit = g.reshape_to(a, g.Shape(a, end=-1), blocks, block_size), np.float32(127)
    absmax, zero = g.ReduceMax(g.Abs(parts), [-1]), np.float32(0)
    scale = g.Add(g.Div(absmax, limit), g.Sub(absmax, absmax))
    ratio = g.Where(g.Greater(scale, zero), g.Div(parts, scale), zero)
    return g.reshape_to(g.Mul(g.Clip(g.Round(ratio), -limit, limit), scale), g.Shape(a))


@decomposition("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    g: Builder,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    reject_options(weight_prepacked=weight_prepacked)
    check_positive(K=K, N=N)
    _check_block_size(block_size)
    if accuracy_level not in range(5):
        raise ValueError(f"accuracy_level must be 0 to 4, not {accuracy_level}")
    if not g_idx and is_input_quantized(accuracy_level, a.dtype, K, block_size):
        a = _round_to_int8(g, a, K // block_size, block_size)
    evaluator = select_builder(g, b, scales, zero_points, g_idx)
    weight = _dequantize_matrix(evaluator, b, scales, zero_points, g_idx, N, K, bits, block_size)
    weight = evaluator.Transpose(evaluator.cast_like(weight, scales))
    return g.add_optional(g.MatMul(a, weight), bias and g.check_shape("bias", bias, N))


def _dequantize_matrix(
    g: Builder,
    b: Value,
    scales: Value,
    zero_points: Value | None,
    g_idx: Value | None,
    rows: int,
    columns: int,
    bits: int,
    block_size: int,
) -> Value:
    unpack_table, blocks = _make_unpack_table(bits), int(ceil_divide(columns, block_size))

    def expand_blocks(per_block: Value) -> Value:
        """Reshape `per_block` to broadcast against the quantized values."""
        per_block = g.cast_to(per_block, dtypes.FLOAT32)
        if g_idx is None:
            return g.Unsqueeze(per_block, [2])
        return g.Transpose(g.gather_rows(g.Transpose(per_block), g.slice_axis(g_idx, 0, 0, columns)))

    packed = _to_matrix(g, "B", b, rows, blocks * block_size * bits // 8)
    quantized = _unpack_bytes(g, packed, unpack_table if zero_points else unpack_table - (1 << bits - 1))
    quantized = g.slice_axis(quantized, 1, 0, columns) if g_idx else g.reshape_to(quantized, rows, blocks, -1)
    if zero_points and zero_points.dtype == _UINT8:
        width = int(ceil_divide(blocks * bits, 8))
        zeros = _unpack_bytes(g, _to_matrix(g, "zero_points", zero_points, rows, width), unpack_table)
        quantized = g.Sub(quantized, expand_blocks(g.slice_axis(zeros, 1, 0, blocks)))
    elif zero_points:
        quantized = g.Sub(quantized, expand_blocks(_to_matrix(g, "zero_points", zero_points, rows, blocks)))
    weight = g.Mul(quantized, expand_blocks(_to_matrix(g, "scales", scales, rows, blocks)))
    return g.slice_axis(g.reshape_to(weight, rows, -1), 1, 0, columns)


@decomposition("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    g: Builder,
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    reject_options(training_mode=training_mode)
    check_positive(K=K, N=N)
    _check_block_size(block_size)
    if quant_type not in _CODEBOOKS:
        raise ValueError(f"quant_type must be 0 (FP4) or 1 (NF4), not {quant_type}")
    evaluator, count = select_builder(g, b, absmax), N * K
    blocks, used_bytes = int(ceil_divide(count, block_size)), (count + 1) // 2
    # Blocks span row boundaries, and a byte's high nibble comes first.
    packed = evaluator.pad_axis(_to_matrix(evaluator, "B", b, 1, used_bytes), 1, blocks * block_size // 2 - used_bytes)
    table = _CODEBOOKS[quant_type][_make_unpack_table(4)[:, ::-1]]
    quantized = _unpack_bytes(evaluator, evaluator.reshape_to(packed, blocks, -1), table)
    scales = evaluator.cast_to(_to_matrix(evaluator, "absmax", absmax, blocks, 1), dtypes.FLOAT32)
    flat = evaluator.slice_axis(evaluator.reshape_to(evaluator.Mul(quantized, scales), -1), 0, 0, count)
    weight = evaluator.cast_like(evaluator.reshape_to(flat, N, K), absmax)
    return g.MatMul(a, evaluator.Transpose(weight) if transB else weight)


@decomposition("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    g: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Return zeros for an out-of-range index, as specified and unlike Gather."""
    shape, is_packed = [int(size) for size in data.info.dims], data.dtype == _UINT8
    rank = len(shape)
    gather_axis, quantize_axis = normalize_axis(gather_axis, rank), normalize_axis(quantize_axis, rank)
    if not is_packed and data.dtype not in _INT4_DTYPES:
        raise ValueError(f"data must be uint8, int4 or uint4, but is {data.info}")
    if is_packed and not 0 == gather_axis < quantize_axis == rank - 1:
        raise ValueError(
            f"gather_axis is {gather_axis} and quantize_axis is {quantize_axis}; for uint8 data of rank {rank},"
            " expected the first axis and a distinct last axis"
        )
    if not is_packed and bits != 4:
        raise ValueError(f"bits must be 4 for data {data.info}, not {bits}")
    _check_block_size(block_size)
    unpack_table = _make_unpack_table(bits)
    length = shape[quantize_axis] * (unpack_table.shape[1] if is_packed else 1)
    blocks = int(ceil_divide(length, block_size))

    def check_blocks(name: str, x: Value, count: int) -> Value:
        return g.check_shape(name, x, *shape[:quantize_axis], count, *shape[quantize_axis + 1 :])

    indices, size = g.cast_to(indices, dtypes.INT64), shape[gather_axis]
    is_inside = g.And(g.GreaterOrEqual(indices, -size), g.Less(indices, size))
    indices = g.Mod(indices, size)

    def gather_values(x: Value, row_indices: Value) -> Value:
        if x.dtype in _INT4_DTYPES:  # NumPy stores each element in a byte anyway, and providers support int8.
            x = g.cast_to(x, np.dtype(np.int8))
        rows = g.Gather(x, row_indices, axis=gather_axis)
        return _unpack_bytes(g, rows, unpack_table) if x.dtype == _UINT8 else g.cast_to(rows, dtypes.FLOAT32)

    def expand_blocks(per_block: Value) -> Value:
        if quantize_axis == gather_axis:
            return gather_values(per_block, g.Div(indices, block_size))
        axis = quantize_axis if quantize_axis < gather_axis else quantize_axis - rank
        return g.Gather(gather_values(per_block, indices), np.arange(length) // block_size, axis=axis)

    quantized = gather_values(data, indices)
    if zero_points:
        count = int(ceil_divide(blocks * bits, 8)) if is_packed else blocks
        quantized = g.Sub(quantized, expand_blocks(check_blocks("zero_points", zero_points, count)))
    elif is_packed:
        quantized = g.Sub(quantized, np.float32(1 << bits - 1))
    rows = g.Mul(quantized, expand_blocks(check_blocks("scales", scales, blocks)))
    if trailing := list(range(gather_axis + 1 - rank, 0)):
        is_inside = g.Unsqueeze(is_inside, trailing)
    return g.cast_like(g.Where(is_inside, rows, np.float32(0)), scales)
