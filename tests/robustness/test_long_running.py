"""A long-running process has bounded caches and memory, can spawn other processes, and exits cleanly."""

import gc
import json
import multiprocessing
import subprocess
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor

import pytest

import partita
from partita.operators import schemas
from partita.planning.plan import Plan
from partita_compiler.backend import compiled_region
from partita_compiler.backend.provider import CompilingProvider
from partita_compiler.backend.weight_cache import PrepackedWeight
from partita_cpu.codegen import jit
from partita_cpu.runtime.memory import Workspace
from tests.support import tiny_models
from tests.support.cpu.compiled import create_compiled_session
from tests.support.graphs import GraphBuilder
from tests.support.models import CHAIN, make_floats, parse_model
from tests.support.nodes import NUMPY_TIER, assert_outputs_match, make_normal

TIMEOUT_SECONDS = 120


def count_instances(instance_type):
    gc.collect()
    return sum(type(item) is instance_type for item in gc.get_objects())


def test_deleted_session_frees_weights_code_and_workspace():
    g = GraphBuilder()
    model = g.build_model(g.Atan(g.MatMul(g.add_input("x", ["n", 23]), g.add_weight(23, 29))))
    create_compiled_session(parse_model(CHAIN)).run(None, {"x": make_floats(1)})  # Initialize process-wide state.
    instance_types = (PrepackedWeight, Workspace, jit.Library)
    session = create_compiled_session(model, threads=2)
    for _ in range(3):
        [result] = session.run(None, {"x": make_normal(5, 23)})
    initial_counts, session_reference = list(map(count_instances, instance_types)), weakref.ref(session)
    del session
    assert all(
        count_instances(instance_type) < count
        for instance_type, count in zip(instance_types, initial_counts, strict=True)
    )
    assert session_reference() is None and result.shape == (5, 29)


def test_bound_call_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(CompilingProvider, "max_shapes", 10)
    session, initial_count = (
        create_compiled_session(parse_model(CHAIN)),
        count_instances(compiled_region._BoundCall),
    )
    for size in range(2, 50):
        session.run(None, {"x": make_normal(size)})
    assert count_instances(compiled_region._BoundCall) - initial_count == 10


def test_region_falls_back_past_specialization_limit(monkeypatch):
    monkeypatch.setattr(compiled_region, "_MAX_SPECIALIZATIONS", 2)
    session = partita.InferenceSession(parse_model("(float[] x) => (float[] y) { y = Neg(x) }"))
    for rank, tier in enumerate(["compiled", "compiled", "numpy"], 1):
        x = make_normal(*[2] * rank)
        assert_outputs_match(session.run(None, {"x": x}), [-x], 0)
        assert [record.tier for record in session.placement()] == [tier]


def test_plan_cache_is_bounded():
    g = GraphBuilder()
    names = [g.add_input("x", [1])]
    for _ in range(30):
        names.append(g.Neg(names[-1]))
    session = partita.InferenceSession(g.build_model(names[-1]), providers=NUMPY_TIER)
    initial_count = count_instances(Plan)
    for name in names[1:]:
        session.run([name], {"x": make_floats(1)})
    assert 0 < count_instances(Plan) - initial_count <= 8


def test_schema_cache_is_bounded():
    count = 5000
    for opset in range(100, 100 + count):
        schemas.get_schema("", "Neg", opset)
    assert schemas.get_schema.cache_info().currsize < count


def test_spawned_process_runs_pickled_session():
    model, make_feeds = tiny_models.build_bert(layer_count=1)
    session, feeds = create_compiled_session(model, threads=2), make_feeds(8, 100)
    expected = session.run(None, feeds)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        assert_outputs_match(child.submit(session.run, None, feeds).result(TIMEOUT_SECONDS), expected, 0)


EXIT_WHILE_RUNNING_SCRIPT = """
import threading
from tests.support import tiny_models
from tests.support.cpu.compiled import create_compiled_session

model, make_feeds = tiny_models.build_bert(layer_count=1)
session, has_run = create_compiled_session(model, threads=3), threading.Barrier(3)

def serve(feeds):
    session.run(None, feeds)
    has_run.wait()
    while True:
        session.run(None, feeds)

for feeds in (make_feeds(8, 100), make_feeds(1, 3)):
    threading.Thread(target=serve, args=[feeds], daemon=True).start()
has_run.wait()
session.run(None, feeds)
"""


def test_interpreter_exits_cleanly_while_daemon_threads_run(pytestconfig):
    command = [sys.executable, "-X", "faulthandler", "-c", EXIT_WHILE_RUNNING_SCRIPT]
    child = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, timeout=TIMEOUT_SECONDS)
    assert (child.returncode, child.stderr) == (0, b"")


def run_endurance_check(check):
    command = [sys.executable, "-m", "partita_tools.benchmarks.endurance", check]
    return json.loads(subprocess.check_output(command))


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
@pytest.mark.parametrize("check", ["shapes", "sessions"])
def test_resident_memory_does_not_grow(check):
    assert run_endurance_check(check)["growth_percent"] < 5


@pytest.mark.full
def test_external_data_may_exceed_two_gigabytes():
    assert run_endurance_check("external")["gigabytes"] > 2.2


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_compilation_does_not_leak_memory():
    """Use a fresh process, whose heap has no free blocks that could hide a leak."""
    script = """if True:
        import mmap
        from partita_cpu.codegen import jit, target
        from partita_cpu.codegen.builder import FunctionBuilder, ModuleBuilder

        for count in (30, 200):
            for number in range(count):
                builder = FunctionBuilder(ModuleBuilder(target.get_host_target()), "kernel", 1)
                builder.emit_return(builder.parameters[0] * number)
                jit.Library(jit.compile_object(builder.module))
            print(int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE)
    """
    initial_bytes, final_bytes = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert final_bytes - initial_bytes < 200 * 10_000
