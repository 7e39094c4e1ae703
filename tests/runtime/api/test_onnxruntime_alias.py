"""The parts of onnxruntime's API that its clients use beyond `run`."""

import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import partita
from partita import OrtValue
from partita.utils import logs
from tests.support.fake_providers import make_fake_provider
from tests.support.models import CHAIN, NUMPY_TIER, make_floats, make_session, parse_model


def create_configured_session(providers=None, **fields):
    return partita.InferenceSession(parse_model(CHAIN), partita.SessionOptions(**fields), providers)


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_defaults_of_onnxruntime(name):
    actual, expected = getattr(partita, name)(), getattr(onnxruntime, name)()
    for field, member in vars(type(expected)).items():
        if isinstance(member, property):
            default = getattr(expected, field)
            assert getattr(actual, field) == getattr(default, "value", default), field


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enums_have_the_members_of_onnxruntime(name):
    expected = getattr(onnxruntime, name).__members__
    assert getattr(partita, name).__members__ == {key: int(value) for key, value in expected.items()}


def test_config_entries_are_stored():
    options, run_options = partita.SessionOptions(), partita.RunOptions()
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert run_options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    assert not options.allow_fallback
    with pytest.raises(partita.InvalidArgument, match="no config entry 'other'"):
        options.get_session_config_entry("other")


@pytest.mark.parametrize(("kind", "name"), [("name", "n"), ("denotation", "DATA_BATCH")])
def test_override_fixes_a_dimension(kind, name):
    model, options = parse_model(CHAIN), partita.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    override = getattr(options, f"add_free_dimension_override_by_{kind}")
    override(name, 2)
    session = partita.InferenceSession(model, options)
    assert session.get_inputs()[0].shape == [2]
    with pytest.raises(partita.InvalidArgument, match=r"expects float32\[2\]"):
        session.run(None, {"x": make_floats(1)})
    with pytest.raises(partita.InvalidArgument, match="dim_value=-1; expected a name and an integer >= 0"):
        override(name, -1)


def test_set_providers_replans_atomically():
    session, feeds = make_session(CHAIN), {"x": make_floats(1)}
    session.run(None, feeds)
    provider = make_fake_provider()
    session.set_providers([provider], [{"eager": "1"}])
    assert session.run(None, feeds) == [2] and provider.compiled_regions
    with pytest.raises(partita.InvalidArgument, match="no option"):
        session.set_providers([(NUMPY_TIER[0], {"bogus": 1})])
    assert session.get_providers() == session._providers == ["Fake", "CPUExecutionProvider"]
    assert session._provider_options["Fake"]["eager"] == "1"


def test_provider_crash_raises_after_disable_fallback():
    session = make_session(CHAIN, [make_fake_provider(on_run=lambda *_: 1 / 0)])
    session.disable_fallback()
    with pytest.raises(partita.capi.onnxruntime_pybind11_state.EPFail, match="ZeroDivision"):
        session.run(None, {"x": make_floats(1)})
    session.enable_fallback()
    with pytest.warns(partita.FallbackWarning):
        assert session.run(None, {"x": make_floats(1)}) == [2]


def test_log_severity_filters_messages(capsys, monkeypatch):
    providers = ["TensorrtExecutionProvider", "CPUExecutionProvider"]
    with pytest.warns(partita.FallbackWarning, match="TensorrtExecutionProvider"):
        create_configured_session(providers)
    monkeypatch.setattr(logs, "_default_severity", logs.WARNING)  # So that it is restored.
    with warnings.catch_warnings(action="error"):
        create_configured_session(providers, log_severity_level=3)
        partita.set_default_logger_severity(4)
        create_configured_session(providers)
    assert capsys.readouterr().err == ""
    create_configured_session([NUMPY_TIER], log_severity_level=0, logid="mine")
    assert "[mine] Abs 'second': CPUExecutionProvider.numpy" in capsys.readouterr().err
    with pytest.raises(partita.InvalidArgument, match="log severity"):
        create_configured_session(log_severity_level=7)


def test_unknown_keyword_warns():
    with pytest.warns(UserWarning, match=r"ignores \['provider'\]"):
        partita.InferenceSession(parse_model(CHAIN), provider="x", disabled_optimizers=["Any"])


def test_binding_by_address():
    session, x, y = make_session(CHAIN), make_floats(0, 0), make_floats(0, 0)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, [2], OrtValue.ortvalue_from_numpy(x).data_ptr())
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, [2], y.ctypes.data)
    x[:] = 1, 2
    session.run_with_iobinding(binding)
    assert y.tolist() == [2, 4]
    with pytest.raises(partita.InvalidArgument, match="buffer_ptr is 0; expected a positive integer address"):
        binding.bind_input("x", "cpu", 0, np.float32, [2], 0)
    with pytest.raises(partita.InvalidArgument, match=r"are object\[1\]; expected a numeric type"):
        binding.bind_input("x", "cpu", 0, object, [1], x.ctypes.data)
    with pytest.raises(partita.InvalidArgument, match="needs element_type and shape"):
        binding.bind_output("y", buffer_ptr=y.ctypes.data)


def test_values_share_memory_under_other_types_and_protocols():
    bits = np.array([0x3F80, 0x4000], np.uint16)
    value = OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert (value.numpy().dtype, value.tensor_size_in_bytes()) == (ml_dtypes.bfloat16, 4)
    assert np.asarray(value).tolist() == [1, 2]
    array = make_floats(1, 2)
    OrtValue.from_dlpack(array).update_inplace(OrtValue.ortvalue_from_numpy(make_floats(3, 4)))
    assert array.tolist() == [3, 4]
    with pytest.raises(partita.InvalidArgument, match="row-major"):
        OrtValue.ortvalue_from_numpy(array[::-1]).data_ptr()


CLIENT = """
import importlib.util, partita
partita.install_as_onnxruntime()
partita.install_as_onnxruntime()
import onnxruntime as ort
from onnxruntime import InferenceSession, RunOptions, get_device
from onnxruntime.capi import build_and_package_info
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
assert (InferenceSession, InvalidArgument) == (partita.InferenceSession, partita.InvalidArgument)
assert tuple(map(int, ort.__version__.split("."))) >= (1, 19)
assert importlib.util.find_spec("onnxruntime") and get_device() in ("CPU", "GPU")
assert importlib.util.find_spec("onnxruntime.quantization") is None
"""


@pytest.mark.parametrize(
    ("prelude", "warns"),
    [("import sys; sys.modules['onnxruntime'] = None", False), ("import onnxruntime", True)],
)
def test_install_as_onnxruntime(prelude, warns):
    process = subprocess.run([sys.executable, "-c", prelude + CLIENT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert ("already imported" in process.stderr) == warns
