"""The worker pool, and sessions that are shared between threads and processes."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from partita_cpu.runtime import abi
from partita_cpu.runtime.thread_pool import get_thread_pool
from tests.support import tiny_models
from tests.support.cpu.compiled import (
    assert_all_compiled,
    assert_matches_numpy,
    create_compiled_session,
)
from tests.support.forking import assert_succeeds_in_fork, needs_fork
from tests.support.graphs import GraphBuilder
from tests.support.nodes import assert_outputs_match

TIMEOUT_SECONDS = 120


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_threads_share_one_session(threads, frequent_thread_switches):
    model, feeds = tiny_models.build_llama_step(layer_count=1)
    series = [feeds(1 + n % 3, 1 + 7 * n, past=n % 4 * 20) for n in range(12)]
    reference_session, shared_session = create_compiled_session(model), create_compiled_session(model, threads)
    expected_results = [reference_session.run(None, inputs) for inputs in series]
    with ThreadPoolExecutor(8) as executor:
        results = executor.map(lambda inputs: shared_session.run(None, inputs), series * 15)
        for actual, expected in zip(results, expected_results * 15, strict=True):
            assert_outputs_match(actual, expected, 1e-5)
    assert_all_compiled(shared_session)


def test_many_threads_compile_at_once(frequent_thread_switches):
    def check_model(seed):
        model, feeds = tiny_models.build_bert(layer_count=1, seed=seed)
        assert_matches_numpy(model, [feeds()], threads=[2])

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(check_model, range(6)))


def test_each_task_runs_once_as_thread_count_changes():
    g = GraphBuilder()
    x = g.add_input("x", ["n"])
    for _ in range(8):
        x = g.Sub(g.Add(x, 1.0), g.ReduceMin(x))
    model, rng = g.build_model(x), np.random.default_rng(0)
    sessions = [create_compiled_session(model, threads) for threads in (2, 7, 3)]
    for iteration in range(300):
        inputs = rng.permutation(rng.integers(1, 60_000)).astype(np.float32)
        np.testing.assert_array_equal(sessions[iteration % 3].run(None, {"x": inputs})[0], inputs + 1)


def count_sleeping_workers(count):
    worker_states = get_thread_pool()._words[abi.FIRST_WORKER_STATE :].reshape(-1, abi.WORKER_STATE_WORDS)
    return worker_states[1:count, abi.ASLEEP].sum()


def test_idle_workers_sleep_and_wake_again():
    model, feeds = tiny_models.build_bert(layer_count=1)
    session, inputs = create_compiled_session(model, 4), feeds(8, 100)
    expected = session.run(None, inputs)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while count_sleeping_workers(4) < 3:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert_outputs_match(session.run(None, inputs), expected, 0)


@needs_fork
def test_forked_child_runs_parent_session():
    model, feeds = tiny_models.build_bert(layer_count=1)
    session, inputs = create_compiled_session(model, 3), feeds(8, 100)
    expected = session.run(None, inputs)
    assert_succeeds_in_fork(lambda: assert_outputs_match(session.run(None, inputs), expected, 0))
    assert_outputs_match(session.run(None, inputs), expected, 0)
