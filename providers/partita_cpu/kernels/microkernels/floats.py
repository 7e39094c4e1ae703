"""Floating-point microkernels."""

from partita.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from partita_cpu.codegen.builder import Pointer, Value
from partita_cpu.codegen.functions import emit_cast
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.microkernels.base import DenseMicrokernel, call_dot_intrinsic, register_microkernel


@register_microkernel((FLOAT32, FLOAT32), (FLOAT32, BFLOAT16), (FLOAT32, FLOAT16), (FLOAT64, FLOAT64))
class FmaMicrokernel(DenseMicrokernel):
    """Fused multiply-add. 16-bit weights are converted to float32 in registers."""

    def load_panel_row(self, row: Pointer, vector_count: int) -> list[Value]:
        return [emit_cast(vector, self.left_dtype) for vector in super().load_panel_row(row, vector_count)]

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        return accumulator.builder.fma(left, right, accumulator)


@register_microkernel((BFLOAT16, BFLOAT16))
class Bfloat16DotMicrokernel(DenseMicrokernel):
    def supports_target(self, target: Target) -> bool:
        return target.multiplies_bfloat16

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        is_x86, lanes = accumulator.builder.target.is_x86, accumulator.lanes
        name = f"x86.avx512bf16.dpbf16ps.{32 * lanes}" if is_x86 else "aarch64.neon.bfdot.v4f32.v8bf16"
        return call_dot_intrinsic(name, f"<{2 * lanes} x bfloat>", left, right, accumulator)


# Kernels that write panels themselves depend on the default format, so they use these entries without a lookup.
FLOAT32_MICROKERNEL, FLOAT64_MICROKERNEL = FmaMicrokernel(FLOAT32, FLOAT32), FmaMicrokernel(FLOAT64, FLOAT64)
BFLOAT16_MICROKERNEL = Bfloat16DotMicrokernel(BFLOAT16, BFLOAT16)
