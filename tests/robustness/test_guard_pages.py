"""The guard pages detect an access that is one byte out of bounds, for every kind of buffer."""

import faulthandler
import signal
import sys
from dataclasses import dataclass
from unittest import mock

import pytest

from partita_compiler.backend.kernel_signature import KernelSignature
from partita_compiler.ir.buffers import Buffer, InputBuffer, OutputBuffer, WeightBuffer
from partita_compiler.ir.scalars import Read
from partita_cpu.backend import compilation
from partita_cpu.codegen.builder import BYTE
from partita_cpu.kernels import base
from partita_cpu.runtime import abi
from tests.support.cpu.compiled import create_compiled_session
from tests.support.cpu.guard_pages import use_guard_pages
from tests.support.graphs import GraphBuilder
from tests.support.isolation import run_isolated
from tests.support.nodes import make_normal

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the child process needs Linux")

BUFFERS = {
    "input": InputBuffer,
    "output": OutputBuffer,
    "intermediate": Buffer,
    "weight": WeightBuffer,
    "packed weight": base.PrepackedBuffer,
}
SHARED_BYTES = {"scratch": abi.SCRATCH_BYTES, "zeros": 4 * abi.ZERO_COUNT}


@dataclass(frozen=True)
class ReadByteKernel(base.Kernel):
    """Reads one byte."""

    memory: Read | str
    offset: int

    def emit_body(self, call):
        call.declare_tasks(1)
        if isinstance(self.memory, Read):
            start = call.scope.pointers[self.memory.buffer]
        else:
            start = {
                "scratch": call.scratch,
                "zeros": call.builder.to_pointer(call.block[abi.ZEROS]),
            }[self.memory]
        call.builder.emit_assignment(f"load volatile i8, {start.cast(BYTE) + self.offset}")


def run_and_read_byte(kind, at_start, overrun):
    """Run a small network, then read the byte that is `overrun` bytes outside a buffer's first or last byte."""
    g = GraphBuilder()
    hidden = g.Add(g.MatMul(g.add_input("x", [5, 7]), g.add_weight(7, 9)), g.add_weight(9))
    session = create_compiled_session(g.build_model(g.MatMul(hidden, g.add_weight(9, 3))))
    select_kernels = compilation.select_program_kernels

    def select_with_extra_read(*arguments):
        kernels_by_op = list(select_kernels(*arguments))
        memory, size = kind, SHARED_BYTES.get(kind)
        if size is None:
            used = (b for _, group in kernels_by_op for item in group for b in KernelSignature(item).buffers)
            buffer = next(b for b in used if type(b) is BUFFERS[kind])
            memory, size = Read(buffer, 0), buffer.size * buffer.dtype.itemsize
        kernels_by_op[-1][1].append(ReadByteKernel(memory, -overrun if at_start else size - 1 + overrun))
        return kernels_by_op

    faulthandler.disable()
    with (
        use_guard_pages(at_start),
        mock.patch.object(compilation, "select_program_kernels", select_with_extra_read),
    ):
        session.run(None, {"x": make_normal(5, 7)})
    return "completed"


@pytest.mark.parametrize("at_start", [False, True], ids=["end", "start"])
@pytest.mark.parametrize("kind", [*BUFFERS, *SHARED_BYTES])
def test_out_of_bounds_read_raises_sigsegv(kind, at_start):
    in_bounds, out_of_bounds = run_isolated(lambda overrun: run_and_read_byte(kind, at_start, overrun), [0, 1])
    assert in_bounds == "completed"
    assert out_of_bounds.endswith(f"exit code {-signal.SIGSEGV}")
