"""`RunOptions.terminate`, and runs in the background."""

import queue
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import partita
from tests.support.fake_providers import make_fake_provider
from tests.support.models import CHAIN, NUMPY_TIER, make_floats, make_session, parse_model

TIMEOUT_SECONDS = 30  # A run that takes longer is considered hung.

LOOP = """(int64 trips, float[2] x) => (float[2] y) {
    y = Loop(trips, , x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
        d = Identity(c)
        w = Cos(v)
    }>
}"""


def test_terminate_flag_cancels_every_run_method_until_cleared():
    session, options, feeds = make_session(CHAIN), partita.RunOptions(), {"x": make_floats(1)}
    binding = session.io_binding()
    binding.bind_cpu_input("x", feeds["x"])
    binding.bind_output("y")
    options.terminate = True
    for run in (session.run, session.run_with_ort_values):
        with pytest.raises(partita.Terminated, match="terminate flag"):
            run(None, feeds, options)
    with pytest.raises(partita.Terminated):
        session.run_with_iobinding(binding, options)
    assert session.run(None, feeds) == [2]
    options.terminate = False
    assert session.run(None, feeds, options) == [2]


def test_run_stops_between_regions():
    options, calls = partita.RunOptions(), []

    def on_run(self, region, arrays):
        calls.append(region.nodes[0].path)
        options.terminate = True

    session = make_session(CHAIN, [make_fake_provider(supported_paths={"first", "third"}, on_run=on_run)])
    with pytest.raises(partita.Terminated):
        session.run(None, {"x": make_floats(1)}, options)
    assert calls == ["first"]


@pytest.mark.parametrize(("providers", "tier"), [(None, "compiled"), ([NUMPY_TIER], "numpy")])
def test_infinite_loop_is_cancelled(providers, tier):
    session, options, errors = make_session(LOOP, providers), partita.RunOptions(), queue.Queue()
    short_feeds = {"trips": np.array(100), "x": make_floats(0, 1)}
    [expected] = session.run(None, short_feeds, options)

    def run_forever():
        try:
            session.run(None, {**short_feeds, "trips": np.array(2**62)}, options)
        except partita.PartitaError as error:
            errors.put(error)

    thread = threading.Thread(target=run_forever, daemon=True)
    thread.start()
    thread.join(0.3)
    assert thread.is_alive()
    options.terminate = True
    np.testing.assert_array_equal(session.run(None, short_feeds)[0], expected)  # Other runs are unaffected.
    assert isinstance(errors.get(timeout=TIMEOUT_SECONDS), partita.Terminated)
    assert {record.tier for record in session.placement() if record.op_type == "Loop"} == {tier}


INTERRUPTED = """
import signal, sys, numpy as np, partita
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits none.
path, compiles, earlier_runs = sys.argv[1:]
providers = [("CPUExecutionProvider", {"compile": compiles})]
session = partita.InferenceSession(path, providers=providers)
run = lambda trips: session.run(None, {"trips": np.array(trips), "x": np.zeros(2, np.float32)})
for _ in range(int(earlier_runs)):
    run(1)
print("ready", flush=True)
try:
    run(2**62)
except KeyboardInterrupt:
    print(run(1)[0])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
@pytest.mark.parametrize(("compiles", "earlier_runs"), ["01", "11", "13"])  # Three runs enable the fast path.
def test_sigint_interrupts_infinite_loop_and_session_stays_usable(compiles, earlier_runs, tmp_path):
    (path := tmp_path / "loop.onnx").write_bytes(parse_model(LOOP).SerializeToString())
    command = [sys.executable, "-c", INTERRUPTED, path, compiles, earlier_runs]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
            assert child.wait(TIMEOUT_SECONDS) == 0
            assert child.stdout.read() == "[1. 1.]\n"
        finally:
            child.kill()


def test_run_options_are_checked():
    with pytest.raises(partita.InvalidArgument, match="has type dict; expected RunOptions or None"):
        make_session(CHAIN).run(None, {"x": make_floats(1)}, {})


def test_background_run_reports_results_and_errors():
    session, calls = make_session(CHAIN), queue.Queue()
    session.run_async(None, {"x": make_floats(1)}, lambda *call: calls.put(call), "mine")
    assert calls.get(timeout=TIMEOUT_SECONDS) == ([2], "mine", "")
    session.run_async(None, {}, lambda *call: calls.put(call), None)
    results, _, error = calls.get(timeout=TIMEOUT_SECONDS)
    assert results == [] and "['x'] are missing" in error
