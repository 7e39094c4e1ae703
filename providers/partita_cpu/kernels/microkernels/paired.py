"""The paired microkernel, which computes two terms of a dot product with one multiplication.

    x0*w0 + x1*w1 = (x0 + w1)*(x1 + w0) - x0*x1 - w0*w1        (Winograd, 1968)

`PairedGemm` subtracts the last two terms, which it sums once per row and once per column. On a CPU with as many adders
as multipliers, pairing two of every three steps saturates both, for 1.5 times the throughput of multiply-adds alone.
Pairs alternate in sign, so that the correction terms do not accumulate if all values have one sign.
"""

from partita.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from partita_cpu.codegen.builder import BYTE, Value
from partita_cpu.codegen.functions import emit_cast
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.microkernels.base import Microkernel, MicrokernelArguments, RegisterTile, register_microkernel

PAIRING_PERIOD = 6  # Steps of K: a positive pair, a direct step, a negative pair and a direct step.


@register_microkernel((FLOAT32, FLOAT32), (FLOAT32, BFLOAT16), (FLOAT32, FLOAT16))
class PairedMicrokernel(Microkernel):
    """Reads one segment of contiguous rows, and the panels of `FmaMicrokernel`.

    The panel is multiplied by the column scales that precede `panel_copy`, and stored there as float32.
    """

    panel_registers, temporary_registers = 2, 4
    scales_panel = True

    def supports_target(self, target: Target) -> bool:
        return target.has_spare_adders

    def list_vector_counts(self, target: Target) -> range:
        return super().list_vector_counts(target)[-1:]

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        """Use inline assembly, because LLVM would move accumulators between registers, and none is free."""
        instruction = 'asm sideeffect "vfmadd231ps $3, $2, $0", "=v,0,v,v"'
        return left.emit_result(f"call {left.type} {instruction}({accumulator}, {left}, {right})")

    def emit_k_loop(self, tile: RegisterTile, arguments: MicrokernelArguments) -> None:
        builder, width, lanes, length = tile.builder, tile.width, tile.lanes, arguments.segment_length
        panel_copy = builder.to_pointer(arguments.panel_copy, FLOAT32)
        rows = [builder.to_pointer(arguments.indirection_buffer[row]) for row in range(tile.height)]

        def load_weights(k: Value) -> list[Value]:
            vectors = []
            for column in range(0, width, lanes):
                vector = emit_cast(arguments.panel.load(k * width + column, lanes), FLOAT32)
                if self.scales_panel:
                    vector *= panel_copy.load(column - width, lanes)
                    panel_copy.store(k * width + column, vector)
                vectors.append(vector)
            return vectors

        def emit_direct_step(k: Value) -> None:
            tile.accumulate_step((self.broadcast_left(row, k) for row in rows), load_weights(k))

        def emit_pair(k: Value, sign: int) -> None:
            def multiply_pair(x: list[Value], w: tuple[Value, Value], accumulator: Value) -> Value:
                factors = (x[0] + w[1], x[1] + w[0]) if sign > 0 else (w[1] - x[0], x[1] - w[0])
                return self.multiply_add(*factors, accumulator)

            left_pairs = ([self.broadcast_left(row, k), self.broadcast_left(row, k + 1)] for row in rows)
            tile.accumulate_step(left_pairs, [*zip(load_weights(k), load_weights(k + 1), strict=True)], multiply_pair)

        paired_length = length - length % PAIRING_PERIOD
        prefetch_address = builder.new_variable(arguments.prefetch_pointer.address)
        with builder.emit_for(0, paired_length, PAIRING_PERIOD) as k:
            for offset, sign in ((0, 1), (3, -1)):
                for _ in range(3):
                    builder.to_pointer(prefetch_address.value, BYTE).prefetch(0, level=2)
                    prefetch_address.value += arguments.prefetch_stride
                emit_pair(k + offset, sign)
                emit_direct_step(k + offset + 2)
        with builder.emit_for(paired_length, length) as k:
            emit_direct_step(k)


@register_microkernel((FLOAT32, FLOAT32))
class PrescaledPairedMicrokernel(PairedMicrokernel):
    """Reads the scaled panel copy that `PairedMicrokernel` has stored."""

    priority, scales_panel = -1, False
