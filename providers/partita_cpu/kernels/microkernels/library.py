"""Generate a microkernel's library: one function for each tile shape, which kernels call through a table."""

from partita_cpu.codegen.builder import BYTE, FunctionBuilder, ModuleBuilder
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.microkernels.base import Microkernel, MicrokernelArguments, RegisterTile


def _list_functions(target: Target, microkernel: Microkernel) -> list[tuple[str, int, int]]:
    return [
        (f"{microkernel.name}_{vector_count}_{height}", vector_count, height)
        for vector_count in microkernel.list_vector_counts(target)
        for height in range(1, microkernel.get_tile_height(target, vector_count) + 1)
    ]


def get_function_names(target: Target, microkernel: Microkernel) -> dict[int, str]:
    """Return the names of the library's functions, by table index."""
    return {microkernel.get_table_index(*shape): name for name, *shape in _list_functions(target, microkernel)}


def build_library(target: Target, microkernel: Microkernel) -> ModuleBuilder:
    module = ModuleBuilder(target)
    for name, vector_count, height in _list_functions(target, microkernel):
        builder = FunctionBuilder(module, name, len(MicrokernelArguments._fields))
        words = dict(zip(MicrokernelArguments._fields, builder.parameters, strict=True))
        arguments = MicrokernelArguments._make(builder.parameters)._replace(
            indirection_buffer=builder.to_pointer(words["indirection_buffer"]),
            panel=builder.to_pointer(words["panel"], microkernel.panel_dtype),
            sums=builder.to_pointer(words["sums"], microkernel.accumulator_dtype),
            prefetch_pointer=builder.to_pointer(words["prefetch_pointer"], BYTE),
        )
        tile = RegisterTile(builder, microkernel, height, vector_count)
        slots = [(arguments.width * row + column, item) for row, column, item in tile.iterate_accumulators()]
        with builder.emit_if(words["k_offset"] > 0):
            for offset, accumulator in slots:
                accumulator.value = arguments.sums.load(offset, tile.lanes)
        microkernel.emit_k_loop(tile, arguments)
        for offset, accumulator in slots:
            arguments.sums.store(offset, accumulator.value)
    return module
