"""A compiled program is data: it prints, survives serialization, and links and runs in another process."""

import io
import pickle
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from partita_compiler.backend import compiled_region
from partita_cpu.backend.compilation import get_driver_object
from partita_cpu.codegen.target import get_host_target
from tests.support.cpu.compiled import assert_all_compiled, create_compiled_session
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal

RUN_STORED_PROGRAM = """
import pickle, sys
from partita_cpu.runtime.executor import Executor
from partita_cpu.runtime.linker import Runtime, link_program

specialization, data, driver, inputs = pickle.load(sys.stdin.buffer)
unexpected = ("llvmlite", "partita_cpu.codegen", "partita_cpu.kernels", "partita_cpu.backend", "partita_compiler.ir")
assert not [name for name in sys.modules if name.startswith(unexpected)]

from partita_cpu.codegen import jit

jit.compile_object = jit.get_object_file = None
executor = Executor(Runtime(jit.load_object, driver, get_fast_path=None), thread_count=2)
program = link_program(data, executor.runtime)
results = [executor.bind_sizes(program, specialization.compute_sizes(x.shape))([x])[0] for x in inputs]
pickle.dump(results, sys.stdout.buffer)
"""


def compile_mlp():
    """Return a session, and the specialization and program data of its only region."""
    graph = GraphBuilder()
    hidden = graph.Tanh(graph.MatMul(graph.add_input("x", ["n", 80]), graph.add_weight(80, 96)))
    session = create_compiled_session(graph.build_model(graph.Softmax(graph.MatMul(hidden, graph.add_weight(96, 72)))))
    compile_region, compiled = compiled_region.compile_region, []

    def record_program(*arguments):
        compiled.append(compile_region(*arguments))
        return compiled[-1]

    with mock.patch.object(compiled_region, "compile_region", record_program):
        session.run(None, {"x": make_normal(9, 80)})
    assert_all_compiled(session)
    [(specialization, program)] = compiled
    return session, specialization, program.data


def test_unpickled_program_links_and_runs_in_another_process():
    session, specialization, data = compile_mlp()
    inputs = [make_normal(row_count, 80) for row_count in (9, 2, 301)]
    stored = pickle.dumps((specialization, data, get_driver_object(get_host_target()), inputs))
    results = pickle.loads(subprocess.check_output([sys.executable, "-c", RUN_STORED_PROGRAM], input=stored))
    for x, actual in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(actual, session.run(None, {"x": x})[0])
    assert specialization.compute_sizes((9, 81)) is None


def test_program_data_is_independent_of_addresses():
    """Both sessions are alive, so their weights and tables have different addresses."""
    first, second = compile_mlp(), compile_mlp()
    assert first[2].weights[0].ctypes.data != second[2].weights[0].ctypes.data
    assert pickle.dumps(first[2]) == pickle.dumps(second[2])


def test_program_data_refers_only_to_its_own_module_and_dtypes():
    modules = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module if module.startswith("partita") else module.split(".")[0])
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(pickle.dumps(compile_mlp()[2]))).load()
    assert modules - {"numpy", "ml_dtypes"} == {"partita_cpu.runtime.program"}


@pytest.mark.parametrize(
    "pattern",
    [
        r"object0: [0-9a-f]{12}, \d+ bytes",
        r"object0 exports \d+ microkernels",
        r"weight1: float32\[[\d, ]+\]",
        r"call \w*Gemm in object\d \(input0, weight\d, slot0, size0\) prefetch weight\d",
        r"call RowKernel in object\d \(.*output0.*\)",
    ],
)
def test_program_data_prints(pattern):
    assert re.search(f"^{pattern}$", str(compile_mlp()[2]), re.MULTILINE)
