"""An exception from a signal handler propagates to the caller, and leaves the session unchanged."""

import ast
import builtins
import functools
import gc
import importlib.metadata
import inspect
import signal
import sys
import threading

import numpy as np
import onnx
import pytest

import partita
from partita import provider_registry
from partita.planning.partition import Partitioner
from partita.utils.signals import call_uninterrupted
from partita_compiler.backend import disk_cache
from partita_cpu import compiled_tier
from partita_cpu.backend import compilation
from partita_cpu.codegen import jit
from tests.support.cpu.compiled import assert_all_compiled
from tests.support.fake_providers import make_fake_provider
from tests.support.graphs import GraphBuilder
from tests.support.models import CHAIN, make_floats, parse_model
from tests.support.nodes import NUMPY_TIER, assert_outputs_match, make_normal
from tests.support.source_files import parse_source_files

pytestmark = [
    pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it sends a POSIX signal"),
    pytest.mark.filterwarnings("error::partita.FallbackWarning"),
]
CPU = ["CPUExecutionProvider"]


class SoftTimeLimitExceeded(Exception):
    pass


ERROR_TYPES = [TimeoutError, ValueError, RuntimeError, KeyError, MemoryError, SoftTimeLimitExceeded]


def send_signal(*_):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)


def install_handler(error):
    def handle_signal(number, frame):
        raise error

    signal.signal(signal.SIGUSR1, handle_signal)


@pytest.fixture(autouse=True)
def restore_handler():
    previous = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, previous)


def assert_raises_same(expected, function, *arguments):
    with pytest.raises(type(expected)) as caught:
        function(*arguments)
    assert caught.value is expected


def signal_on_first_call(monkeypatch, owner, name):
    original, pending_signals = getattr(owner, name), [send_signal]

    def call_after_signal(*arguments, **keywords):
        if pending_signals:
            pending_signals.pop()()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, call_after_signal)


def trace_calls(function, on_call):
    """Run `function`, and call `on_call` at the start of each of Partita's functions."""

    def trace(frame, event, argument):
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # Its finalizer resumes it.
        if frame.f_globals.get("__name__", "").startswith("partita") and not is_generator:
            on_call(frame.f_code)

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # A signal may interrupt `close` itself.
@pytest.mark.parametrize("providers", [CPU, NUMPY_TIER], ids=["compiled", "numpy"])
def test_signal_propagates_from_every_function(providers, tmp_path):
    g, path, feeds = GraphBuilder(), tmp_path / "model.onnx", {"x": make_normal(2, 160)}
    bias = g.Neg(g.add_weight(128))  # It is folded.
    model = g.build_model(g.Relu(g.Add(g.MatMul(g.add_input("x", ["n", 160]), g.add_weight(160, 128)), bias)))
    onnx.save(model, path, save_as_external_data=True)
    first_session = partita.InferenceSession(path, providers=providers)
    expected, sessions = first_session.run(None, feeds), []

    def load_and_run():
        sessions[:] = []
        sessions.append(partita.InferenceSession(path, providers=providers))
        sessions[0].run(None, feeds)

    functions = {}
    trace_calls(load_and_run, functions.setdefault)
    interrupted_count = 0
    for index, code in enumerate(functions):
        install_handler(error := ERROR_TYPES[index % len(ERROR_TYPES)]("timeout"))
        try:
            trace_calls(load_and_run, lambda called, code=code: called is code and send_signal())
        except Exception as caught:
            assert caught is error, code
            interrupted_count += 1
        else:
            assert error.__traceback__ is None, code  # A cache hit skipped the call.
        for session in sessions:
            assert_outputs_match(session.run(None, feeds), expected, 0)
            assert [r.tier for r in session.placement()] == [r.tier for r in first_session.placement()]
    gc.collect()
    assert interrupted_count > 0.9 * len(functions) > 50


@pytest.mark.parametrize("error_type", ERROR_TYPES)
def test_signal_propagates_from_native_run(error_type, monkeypatch):
    session, feeds = (
        partita.InferenceSession(parse_model(CHAIN), providers=CPU),
        {"x": make_floats(1, 2)},
    )
    runtime = compilation.get_runtime(compiled_tier.CompiledTier()._target)
    signal_on_first_call(monkeypatch, runtime, "run")
    install_handler(error := error_type())
    assert_raises_same(error, session.run, None, feeds)
    assert session.run(None, feeds)[0].tolist() == [2, 4]
    assert_all_compiled(session)


@pytest.mark.parametrize(
    ("owner", "name", "factor"), [(disk_cache, "_open_kernel_cache", 1.0625), (jit, "compile_object", 1.1875)]
)
def test_signal_propagates_from_cache_access_and_code_generation(owner, name, factor, monkeypatch):
    g = GraphBuilder()
    session = partita.InferenceSession(g.build_model(g.Mul(g.add_input("x", [7]), factor)), providers=CPU)
    feeds = {"x": make_normal(7)}
    signal_on_first_call(monkeypatch, owner, name)
    install_handler(error := TimeoutError())
    assert_raises_same(error, session.run, None, feeds)
    assert_outputs_match(session.run(None, feeds), [feeds["x"] * factor], 0)
    assert_all_compiled(session)


@pytest.mark.parametrize(
    ("cached_function", "owner", "name"),
    [
        (compiled_tier._get_self_check_error, compiled_tier, "build_program"),
        (provider_registry._find_entry_points, importlib.metadata, "entry_points"),
        (provider_registry._load_tiers, importlib.metadata.EntryPoint, "load"),
    ],
)
def test_interrupted_discovery_is_not_cached(cached_function, owner, name, monkeypatch):
    cached_function.cache_clear()
    provider_registry._load_tiers.cache_clear()
    signal_on_first_call(monkeypatch, owner, name)
    install_handler(error := TimeoutError())
    assert_raises_same(error, partita.get_available_providers)
    session = partita.InferenceSession(parse_model(CHAIN), providers=CPU)
    session.run(None, {"x": make_floats(1)})
    assert_all_compiled(session)


@pytest.mark.parametrize("stage", ["infer", "construct", "call"])
def test_signal_propagates_from_custom_operator(stage):
    def infer(x):
        if stage == "infer":
            send_signal()
        return x.dtype, x.shape

    @partita.custom_op("test", "Copy", infer=infer)
    class Copy:
        def __init__(self):
            if stage == "construct":
                send_signal()

        def __call__(self, x):
            send_signal()

    g, options = GraphBuilder(), partita.SessionOptions()
    model = g.build_model(g.Copy(g.add_input("x", [1]), domain="test"))
    options.register_custom_op(Copy)
    install_handler(error := ValueError())
    assert_raises_same(
        error,
        lambda: partita.InferenceSession(model, options, CPU).run(None, {"x": make_floats(1)}),
    )


def raise_and_uninstall(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise TimeoutError


def raise_without_parameters(number, frame, message=""):
    del number, frame
    raise TimeoutError(message)


class Alarm:
    def __call__(self, *arguments):
        del arguments
        raise TimeoutError


@pytest.mark.parametrize(
    "handler",
    [
        raise_and_uninstall,
        raise_without_parameters,
        functools.partial(raise_without_parameters, message="timeout"),
        Alarm(),
        Alarm().__call__,
    ],
)
def test_every_handler_type_is_recognized(handler):
    session = partita.InferenceSession(parse_model(CHAIN), providers=[make_fake_provider(on_run=send_signal)])
    signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(TimeoutError):
        session.run(None, {"x": make_floats(1)})


def test_wrapped_signal_exception_is_unwrapped():
    def wrap_exception(*_):
        try:
            send_signal()
        except OSError:
            raise RuntimeError("the device is lost") from None

    session = partita.InferenceSession(parse_model(CHAIN), providers=[make_fake_provider(on_run=wrap_exception)])
    install_handler(error := TimeoutError())
    assert_raises_same(error, session.run, None, {"x": make_floats(1)})


def raise_timeout(*_):
    raise TimeoutError("the device does not respond")


def test_provider_error_falls_back_inside_signal_except_clause():
    session = partita.InferenceSession(parse_model(CHAIN), providers=[make_fake_provider(on_run=raise_timeout)])
    install_handler(TimeoutError())
    with pytest.warns(partita.FallbackWarning, match="does not respond"):
        try:
            send_signal()
        except TimeoutError:
            assert session.run(None, {"x": make_floats(1)})[0].tolist() == [2]


def test_signal_during_replanning_preserves_placement(monkeypatch):
    session = partita.InferenceSession(parse_model(CHAIN), providers=[make_fake_provider(on_run=raise_timeout)])
    placement = session.placement()
    signal_on_first_call(monkeypatch, Partitioner, "partition_graph")
    install_handler(error := SoftTimeLimitExceeded())
    assert_raises_same(error, session.run, None, {"x": make_floats(1)})
    assert session.placement() == placement
    with pytest.warns(partita.FallbackWarning):
        assert session.run(None, {"x": make_floats(1)})[0].tolist() == [2]


def test_uninterrupted_call_finishes_before_raising():
    results = []
    install_handler(error := TimeoutError())
    assert_raises_same(error, call_uninterrupted, lambda: (send_signal(), results.append(1)))
    assert results == [1]


def test_freeing_session_calls_no_python_function():
    """The interpreter would discard an exception that a handler raised inside one."""
    g, called_functions = GraphBuilder(), []
    model = g.build_model(g.Sinh(g.MatMul(g.add_input("x", ["n", 19]), g.add_weight(19, 31))))
    session = partita.InferenceSession(model, providers=CPU)
    session.run(None, {"x": np.ones((3, 19), np.float32)})
    gc.collect()
    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: called_functions.append(frame.f_code))
    try:
        del session
        gc.collect()
    finally:
        sys.settrace(previous)
    assert [code for code in called_functions if "hypothesis" not in code.co_filename] == []


def catches_built_in_class(clause):
    names = [node.id for node in ast.walk(clause.type) if isinstance(node, ast.Name)]
    # An uppercase name is a tuple of classes, which may include built-in ones.
    return any(hasattr(builtins, name) or name.isupper() for name in names)


def reraises_signal_exception(clause):
    exits = [node for node in ast.walk(clause) if isinstance(node, ast.Raise | ast.Return)]
    always_reraises = exits == clause.body[-1:] and ast.unparse(exits[0]) == "raise"
    return always_reraises or ast.unparse(clause.body[0]).startswith("reraise_signal_exception(")


def test_every_except_clause_reraises_signal_exception():
    violations = [
        f"{name}:{node.lineno}"
        for name, tree in parse_source_files()
        for node in ast.walk(tree)
        if isinstance(node, ast.ExceptHandler) and name != "runtime/partita/utils/signals.py"
        if catches_built_in_class(node) and not reraises_signal_exception(node)
    ]
    assert violations == []
