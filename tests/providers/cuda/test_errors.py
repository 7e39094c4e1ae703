"""Error reporting when there is no GPU, or when the GPU fails."""

import gc
import importlib.util

import numpy as np
import pytest

import partita
from partita_cuda import backend
from partita_cuda.driver import detection
from tests.support.cuda.emulator import EmulatedGpu
from tests.support.cuda.sessions import CUDA, assert_all_on_gpu, create_cuda_session
from tests.support.models import parse_model

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
GATHER = parse_model("(int64[n] i) => (float[] y) { [pick] y = Gather(table, i) }", table=TABLE)
OUTER = parse_model("(float[n, 1] x) => (float[] y) { t = Transpose(x)  y = Mul(x, t) }")


def get_uncached_reason():
    return detection.get_unavailability_reason.__wrapped__(0)


@pytest.fixture
def runtime(monkeypatch):
    """Patch CuPy's runtime module to report one usable GPU."""
    runtime = pytest.importorskip("cupy.cuda.runtime")
    monkeypatch.setattr(detection, "has_driver", lambda: True)
    monkeypatch.setattr(detection, "LIBRARIES", {})
    for name, value in (("driverGetVersion", 13000), ("runtimeGetVersion", 13000)):
        monkeypatch.setattr(runtime, name, lambda value=value: value)
    monkeypatch.setattr(runtime, "getDeviceCount", lambda: 1)
    assert get_uncached_reason() is None
    return runtime


def test_no_cupy(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert 'CuPy is not installed; run `pip install ".[cuda]"`' in get_uncached_reason()


def test_no_driver(runtime, monkeypatch):
    monkeypatch.setattr(detection, "has_driver", lambda: False)
    assert "no NVIDIA driver is installed; install one" in get_uncached_reason()


def test_old_driver(runtime, monkeypatch):
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: 12040)
    assert "too old for CUDA 13; update it" in get_uncached_reason()


def test_no_device(runtime, monkeypatch):
    def raise_no_device():
        raise runtime.CUDARuntimeError(100)

    assert "no CUDA device 3; choose a device_id below 1" in detection.get_unavailability_reason.__wrapped__(3)
    monkeypatch.setattr(runtime, "getDeviceCount", raise_no_device)
    assert "no CUDA device is usable" in get_uncached_reason()


def test_missing_library(runtime, monkeypatch):
    monkeypatch.setattr(detection, "LIBRARIES", {"cuDNN": lambda: __import__("absent_module")})
    assert "cuDNN cannot be loaded (No module named 'absent_module'); run" in get_uncached_reason()


@pytest.mark.parametrize("index", [4, -5, 2**40])
def test_out_of_range_index_error_names_node(gpu, index):
    session = create_cuda_session(GATHER)
    with pytest.raises(partita.NodeFailed, match="Gather node 'pick'"):
        session.run(None, {"i": np.array([0, index])})
    np.testing.assert_array_equal(session.run(None, {"i": np.array([3, -4])})[0], TABLE[[3, 0]])
    assert_all_on_gpu(session)


def test_out_of_memory_leaves_the_session_usable(gpu):
    session = create_cuda_session(OUTER, gpu_mem_limit=64 << 20)
    with pytest.raises(partita.NodeFailed, match=r"out of memory.*gpu_mem_limit"):
        session.run(None, {"x": np.ones((8192, 1), np.float32)})
    assert session.run(None, {"x": np.full((3, 1), 2, np.float32)})[0].tolist() == [[4] * 3] * 3
    assert_all_on_gpu(session)


def test_graph_cache_is_bounded(emulator, monkeypatch):
    session = create_cuda_session(OUTER)

    def measure_used_bytes(sizes):
        for size in sizes:
            session.run(None, {"x": np.ones((size, 1), np.float32)})
        gc.collect()
        return emulator()[-1].used_bytes

    sizes = [2**power for power in range(1, 8)]
    unbounded_bytes = measure_used_bytes(sizes[::-1])
    monkeypatch.setattr(backend, "GRAPHS_PER_REGION", 2)
    session = create_cuda_session(OUTER)
    assert measure_used_bytes(sizes[::-1]) == measure_used_bytes(sizes[:2]) < unbounded_bytes


@pytest.mark.parametrize("method", ["load_kernels", "create_launcher"])
def test_device_failure_falls_back_and_reports_cause(emulator, monkeypatch, method):
    def raise_device_error(*_):
        raise RuntimeError("the device fell off the bus")

    monkeypatch.setattr(EmulatedGpu, method, raise_device_error)
    feeds = {"i": np.array([1])}
    session = partita.InferenceSession(GATHER, providers=[CUDA])
    with pytest.warns(partita.FallbackWarning, match="fell off the bus"):
        np.testing.assert_array_equal(session.run(None, feeds)[0], TABLE[[1]])
    assert session.placement()[0].provider == "CPUExecutionProvider"
    with pytest.raises(partita.ProviderError, match="fell off the bus"):
        create_cuda_session(GATHER).run(None, feeds)
