"""DequantizePacked: the block formats of GGUF files.

A decoder takes one row of bytes per block and returns the float32 values, in any shape that preserves their order.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from partita.ir import dtypes
from partita_cpu.reference.precision import cast_array
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_shape, get_option

Decoder = Callable[[np.ndarray], np.ndarray]


class _BlockFormat(NamedTuple):
    element_count: int
    byte_count: int
    decode: Decoder


_FORMATS: dict[str, _BlockFormat] = {}

_NONLINEAR_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
# The values of float4e2m1, doubled; its negative zero decodes as zero.
_FLOAT4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)


def _register_format(name: str, element_count: int, byte_count: int) -> Callable[[Decoder], Decoder]:
    def register_decoder(decode: Decoder) -> Decoder:
        _FORMATS[f"gguf:{name}"] = _BlockFormat(element_count, byte_count, decode)
        return decode

    return register_decoder


def _read_float16(blocks: np.ndarray, offset: int = 0) -> np.ndarray:
    return blocks[:, offset : offset + 2].view("<f2").astype(np.float32)


def _unpack_bits(data: np.ndarray, bits: int, run_length: int) -> np.ndarray:
    """Unpack unsigned fields: the lowest field of each byte in a run of `run_length` bytes, then the next, etc."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = (data.reshape(len(data), -1, 1, run_length) >> shifts) & (2**bits - 1)
    return fields.reshape(len(data), -1).view(np.int8)


def _dequantize_blocks(quantized: np.ndarray, scales: np.ndarray, offsets: np.ndarray | None = None) -> np.ndarray:
    """Split each block into equal sub-blocks, one per scale, and apply the scale and offset to each."""
    values = quantized.reshape(*scales.shape, -1) * scales[..., None]
    return values if offsets is None else values + offsets[..., None]


def _unpack_5_bits(data: np.ndarray) -> np.ndarray:
    return _unpack_bits(data[:, 4:], 4, 16) | _unpack_bits(data[:, :4], 1, 1) << 4


@_register_format("q4_0", 32, 18)
def _decode_q4_0(blocks: np.ndarray) -> np.ndarray:
    return _dequantize_blocks(_unpack_bits(blocks[:, 2:], 4, 16) - 8, _read_float16(blocks))


@_register_format("q4_1", 32, 20)
def _decode_q4_1(blocks: np.ndarray) -> np.ndarray:
    return _dequantize_blocks(_unpack_bits(blocks[:, 4:], 4, 16), _read_float16(blocks), _read_float16(blocks, 2))


@_register_format("q5_0", 32, 22)
def _decode_q5_0(blocks: np.ndarray) -> np.ndarray:
    return _dequantize_blocks(_unpack_5_bits(blocks[:, 2:]) - 16, _read_float16(blocks))


@_register_format("q5_1", 32, 24)
def _decode_q5_1(blocks: np.ndarray) -> np.ndarray:
    return _dequantize_blocks(_unpack_5_bits(blocks[:, 4:]), _read_float16(blocks), _read_float16(blocks, 2))


@_register_format("q8_0", 32, 34)
@_register_format("q8_1", 32, 36)
def _decode_q8(blocks: np.ndarray) -> np.ndarray:
    return _dequantize_blocks(blocks[:, -32:].view(np.int8), _read_float16(blocks))


@_register_format("q1_0", 128, 18)
def _decode_q1_0(blocks: np.ndarray) -> np.ndarray:
    return _dequantize_blocks(2 * _unpack_bits(blocks[:, 2:], 1, 1) - 1, _read_float16(blocks))


@_register_format("q2_0", 64, 18)
def _decode_q2_0(blocks: np.ndarray) -> np.ndarray:
    return _dequantize_blocks(_unpack_bits(blocks[:, 2:], 2, 1) - 1, _read_float16(blocks))


@_register_format("q2_k", 256, 84)
def _decode_q2_k(blocks: np.ndarray) -> np.ndarray:
    scales, minima = np.hsplit(_unpack_bits(blocks[:, :16], 4, 16), 2)
    quantized = _unpack_bits(blocks[:, 16:80], 2, 32)
    return _dequantize_blocks(quantized, _read_float16(blocks, 80) * scales, -_read_float16(blocks, 82) * minima)


@_register_format("q3_k", 256, 110)
def _decode_q3_k(blocks: np.ndarray) -> np.ndarray:
    quantized = _unpack_bits(blocks[:, 32:96], 2, 32) | _unpack_bits(blocks[:, :32], 1, 32) << 2
    scales = _unpack_bits(blocks[:, 96:104], 4, 8) | _unpack_bits(blocks[:, 104:108], 2, 4) << 4
    return _dequantize_blocks(quantized - 4, _read_float16(blocks, 108) * (scales - 32))


def _apply_6_bit_scales(quantized: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Apply eight scales and minima, packed in 12 bytes. The last four of each are split across two bytes."""
    first, second, rest = np.hsplit(blocks[:, 4:16], 3)
    scales = np.hstack([first & 63, rest & 15 | first >> 6 << 4])
    minima = np.hstack([second & 63, rest >> 4 | second >> 6 << 4])
    return _dequantize_blocks(quantized, _read_float16(blocks) * scales, -_read_float16(blocks, 2) * minima)


@_register_format("q4_k", 256, 144)
def _decode_q4_k(blocks: np.ndarray) -> np.ndarray:
    return _apply_6_bit_scales(_unpack_bits(blocks[:, 16:], 4, 32), blocks)


@_register_format("q5_k", 256, 176)
def _decode_q5_k(blocks: np.ndarray) -> np.ndarray:
    quantized = _unpack_bits(blocks[:, 48:], 4, 32) | _unpack_bits(blocks[:, 16:48], 1, 32) << 4
    return _apply_6_bit_scales(quantized, blocks)


@_register_format("q6_k", 256, 210)
def _decode_q6_k(blocks: np.ndarray) -> np.ndarray:
    quantized = _unpack_bits(blocks[:, :128], 4, 64) | _unpack_bits(blocks[:, 128:192], 2, 32) << 4
    return _dequantize_blocks(quantized - 32, _read_float16(blocks, 208) * blocks[:, 192:208].view(np.int8))


@_register_format("q8_k", 256, 292)
def _decode_q8_k(blocks: np.ndarray) -> np.ndarray:
    return _dequantize_blocks(blocks[:, 4:260].view(np.int8), blocks[:, :4].view("<f4"))


@_register_format("iq4_nl", 32, 18)
def _decode_iq4_nl(blocks: np.ndarray) -> np.ndarray:
    return _dequantize_blocks(_NONLINEAR_LEVELS[_unpack_bits(blocks[:, 2:], 4, 16)], _read_float16(blocks))


@_register_format("iq4_xs", 256, 136)
def _decode_iq4_xs(blocks: np.ndarray) -> np.ndarray:
    scales = _unpack_bits(blocks[:, 4:8], 4, 1) | _unpack_bits(blocks[:, 2:4], 2, 1) << 4
    levels = _NONLINEAR_LEVELS[_unpack_bits(blocks[:, 8:], 4, 16)]
    return _dequantize_blocks(levels, _read_float16(blocks) * (scales - 32))


def _unpack_trits(data: np.ndarray, count: int) -> np.ndarray:
    """Unpack the leading `count` base-3 digits of each byte, read as a fraction of 256."""
    fractions = data[:, None] * (3 ** np.arange(count, dtype=np.uint8))[:, None]
    return (fractions.astype(np.int16) * 3 >> 8).reshape(len(data), -1)


@_register_format("tq1_0", 256, 54)
def _decode_tq1_0(blocks: np.ndarray) -> np.ndarray:
    parts = (
        _unpack_trits(blocks[:, :32], 5),
        _unpack_trits(blocks[:, 32:48], 5),
        _unpack_trits(blocks[:, 48:52], 4),
    )
    return _dequantize_blocks(np.hstack(parts) - 1, _read_float16(blocks, 52))


@_register_format("tq2_0", 256, 66)
def _decode_tq2_0(blocks: np.ndarray) -> np.ndarray:
    return _dequantize_blocks(_unpack_bits(blocks[:, :64], 2, 32) - 1, _read_float16(blocks, 64))


@_register_format("mxfp4", 32, 17)
def _decode_mxfp4(blocks: np.ndarray) -> np.ndarray:
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return _dequantize_blocks(_FLOAT4_LEVELS[_unpack_bits(blocks[:, 1:], 4, 16)], scales)


@_register_format("nvfp4", 64, 36)
def _decode_nvfp4(blocks: np.ndarray) -> np.ndarray:
    magnitudes = (blocks[:, :4] & 127).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    # Of float8's two NaN encodings, 0x7F decodes as zero, and 0xFF as an ordinary exponent and mantissa.
    magnitudes = np.select([blocks[:, :4] == 0x7F, blocks[:, :4] == 0xFF], [0, 480], magnitudes)
    return _dequantize_blocks(_FLOAT4_LEVELS[_unpack_bits(blocks[:, 4:], 4, 8)], magnitudes / 2)


@register_kernel("DequantizePacked", since=29, limits="not the iq1, iq2 and iq3 formats")
def dequantize_packed(x: np.ndarray, *, format: str, shape: Sequence[int], output_dtype: int) -> np.ndarray:
    element_count, byte_count, decode = get_option("format", format, _FORMATS)
    if not shape or min(shape) < 0 or shape[-1] % element_count:
        raise ValueError(f"shape is {list(shape)}; expected non-negative sizes, the last a multiple of {element_count}")
    block_count = math.prod(shape) // element_count
    check_shape("x", x, block_count * byte_count)
    values = decode(np.ascontiguousarray(x).reshape(block_count, byte_count)) if block_count else x
    return cast_array(values.reshape(shape), dtypes.from_onnx(output_dtype))
