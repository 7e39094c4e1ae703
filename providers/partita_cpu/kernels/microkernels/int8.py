"""Microkernels for 8-bit integers. They accumulate exactly, in int32."""

import numpy as np

from partita.ir.dtypes import INT32
from partita_cpu.codegen.builder import Value
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.microkernels.base import DenseMicrokernel, call_dot_intrinsic, register_microkernel

INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)


class Int8DotMicrokernel(DenseMicrokernel):
    """Both operands of `multiply_add` have four 8-bit values in each lane. N-bit microkernels rely on this."""


@register_microkernel((UINT8, INT8))
class VnniMicrokernel(Int8DotMicrokernel):
    priority = 10

    def supports_target(self, target: Target) -> bool:
        return target.has_vnni

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        # The operands stay 32-bit words, which LLVM accepts and its older versions require.
        return call_dot_intrinsic(f"x86.avx512.vpdpbusd.{32 * left.lanes}", left.type, left, right, accumulator)


@register_microkernel((INT8, INT8))
class SdotMicrokernel(Int8DotMicrokernel):
    def supports_target(self, target: Target) -> bool:
        return target.has_feature("dotprod")

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        return call_dot_intrinsic("aarch64.neon.sdot.v4i32.v16i8", "<16 x i8>", left, right, accumulator)


@register_microkernel((UINT8, INT8))
class PmaddwdMicrokernel(Int8DotMicrokernel):
    """For x86 without VNNI. Even and odd bytes are multiplied separately in 16 bits, as `pmaddubsw` would saturate."""

    panel_registers, temporary_registers = 2, 4

    def supports_target(self, target: Target) -> bool:
        return target.is_x86

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        builder, lanes = accumulator.builder, 2 * accumulator.lanes
        unsigned, signed = (
            Value(builder, builder.emit_assignment(f"bitcast {words} to <{lanes} x i16>"), np.dtype(dtype), lanes)
            for words, dtype in ((left, np.uint16), (right, np.int16))
        )
        name = "llvm.x86." + {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[lanes]
        even, odd = (
            Value(builder, builder.call_external(name, accumulator.type, *operands), INT32, accumulator.lanes)
            for operands in ((unsigned & 0xFF, signed << 8 >> 8), (unsigned >> 8, signed >> 8))
        )
        return accumulator + (even + odd)
