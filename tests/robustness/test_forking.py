"""A child that is forked while another thread loads or compiles inherits no held lock and no partial state."""

import ast
import contextlib
import gc
import importlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import pytest

import partita
from partita import session
from partita.planning.plan import Plan
from partita.utils import locks
from partita_compiler.frontend.tracer import Tracer
from partita_cpu.codegen import jit
from tests.support.cpu.compiled import assert_all_compiled, create_compiled_session
from tests.support.forking import CHILD_TIMEOUT_SECONDS, assert_succeeds_in_fork, needs_fork
from tests.support.graphs import GraphBuilder
from tests.support.nodes import assert_outputs_match, make_normal
from tests.support.source_files import parse_source_files

pytestmark = needs_fork
FEEDS = {"x": make_normal(11)}


class ForkBarrier:
    """Blocks a thread until a fork begins."""

    current = None

    def __init__(self):
        self._is_reached, self.is_forking = threading.Event(), threading.Event()
        ForkBarrier.current = self

    def wait_for_fork(self):
        self._is_reached.set()
        assert self.is_forking.wait(CHILD_TIMEOUT_SECONDS)

    def assert_child_succeeds(self, in_thread, in_child):
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(in_thread)
            assert self._is_reached.wait(CHILD_TIMEOUT_SECONDS)
            assert_succeeds_in_fork(in_child)
            future.result()


if hasattr(os, "register_at_fork"):  # It runs before Partita's hook, which was registered earlier.
    os.register_at_fork(before=lambda: ForkBarrier.current and ForkBarrier.current.is_forking.set())


def create_model(factor):
    g = GraphBuilder()
    return g.build_model(g.Mul(g.add_input("x", [11]), factor))


def assert_compiles(factor):
    assert_outputs_match(create_compiled_session(create_model(factor)).run(None, FEEDS), [FEEDS["x"] * factor], 0)


@pytest.mark.parametrize(
    ("owner", "name", "factor"),
    [
        (session, "load_model", 3.25),
        (Plan, "_build_program", 3.5),
        (Tracer, "trace_region", 3.75),
        (jit, "compile_object", 4.25),
    ],
)
def test_fork_waits_for_loading_and_compilation(owner, name, factor, monkeypatch):
    assert_compiles(2.25)
    barrier, original, sessions = ForkBarrier(), getattr(owner, name), []

    def call_after_barrier(*arguments):
        assert gc.isenabled()
        barrier.wait_for_fork()
        return original(*arguments)

    def load_and_run():
        sessions.append(partita.InferenceSession(create_model(factor)))
        sessions[0].run(None, FEEDS)

    def check_child():
        assert gc.isenabled()
        for inherited in sessions:
            assert_outputs_match(inherited.run(None, FEEDS), [FEEDS["x"] * factor], 0)
            assert_all_compiled(inherited)
        assert_compiles(factor + 10)

    monkeypatch.setattr(owner, name, call_after_barrier)
    barrier.assert_child_succeeds(load_and_run, check_child)


def test_fork_waits_for_llvmlite_lock():
    assert_compiles(2.25)
    barrier = ForkBarrier()

    def hold_lock():
        with llvm.ffi.lib._lock:
            barrier.wait_for_fork()

    barrier.assert_child_succeeds(hold_lock, lambda: assert_compiles(5.25))


def test_fork_waits_for_lazy_import(tmp_path, monkeypatch):
    barrier = ForkBarrier()
    monkeypatch.setitem(sys.modules, "fork_barrier", barrier)
    monkeypatch.syspath_prepend(tmp_path)
    source = "import fork_barrier\nfork_barrier.wait_for_fork()\nIS_COMPLETE = True\n"
    (tmp_path / "slow_module.py").write_text(source)

    def import_module():
        with locks.defer_fork():
            assert importlib.import_module("slow_module").IS_COMPLETE

    barrier.assert_child_succeeds(import_module, import_module)
    del sys.modules["slow_module"]


@pytest.mark.parametrize("step", [1, -1])
def test_fork_waits_for_nested_locks_in_any_order(step):
    barrier, acquired = ForkBarrier(), []
    factories = [locks.defer_fork, locks.create_lock, locks.create_lock][::step]

    def acquire_nested_locks():
        with contextlib.ExitStack() as stack:
            for create_lock in factories:
                stack.enter_context(lock := create_lock())
                acquired.append(lock)
                barrier.wait_for_fork()

    def check_child():
        assert len(acquired) == 3 and all(lock.acquire(blocking=False) for lock in acquired)

    barrier.assert_child_succeeds(acquire_nested_locks, check_child)


def find_unprotected_imports(node, is_in_function=False):
    if isinstance(node, ast.Import | ast.ImportFrom) and is_in_function:
        yield node
    elif not (isinstance(node, ast.With) and ast.unparse(node.items[0]) == "defer_fork()"):
        is_in_function |= isinstance(node, ast.FunctionDef)
        for child in ast.iter_child_nodes(node):
            yield from find_unprotected_imports(child, is_in_function)


def test_every_lazy_import_defers_forks():
    violations = [
        f"{name}:{node.lineno}" for name, tree in parse_source_files() for node in find_unprotected_imports(tree)
    ]
    assert violations == []
