"""The driver's library calls, checked against the real packages' signatures without a device."""

import inspect
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from partita_cuda.gpu import ConvolutionProblem, MatmulProblem, MatrixLayout

cupy = pytest.importorskip("cupy")
FLOAT32 = np.dtype(np.float32)
WORKSPACE = SimpleNamespace(ptr=4096)


@pytest.fixture(autouse=True)
def stream(monkeypatch):
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: SimpleNamespace(ptr=7))


def record_calls(module, monkeypatch, names):
    """Replace compiled functions with recorders that check each call against the documented signature."""
    calls = {}
    for name in names:
        declared = re.search(r"\((.*?)\)", getattr(module, name).__doc__)[1]
        parameters = [part.split("=")[0].split()[-1] for part in declared.split(",") if part]

        def record_call(*arguments, name=name, parameters=parameters):
            calls.setdefault(name, []).append(dict(zip(parameters, arguments, strict=True)))
            return 100 + sum(map(len, calls.values()))

        monkeypatch.setattr(module, name, record_call)
    return calls


def test_cublaslt(monkeypatch):
    blas = pytest.importorskip("partita_cuda.driver.blas")
    used = set(re.findall(r"cublasLt\.([a-z_]+)", inspect.getsource(blas)))
    calls = record_calls(blas.cublasLt, monkeypatch, used)
    problem = MatmulProblem(FLOAT32, 1, MatrixLayout(5, 3, 3, 1, 0), MatrixLayout(3, 4, 1, 3, 0), True, False)
    blas.Matmul(1, problem, WORKSPACE, 64)([1000, 2000, 3000, 4000])
    [call] = calls["matmul"]
    assert [call[name] for name in ("a", "b", "d", "workspace", "stream")] == [
        2000,
        1000,
        3000,
        4096,
        7,
    ]
    layouts = [(c["rows"], c["cols"], c["ld"]) for c in calls["matrix_layout_create"]]
    assert layouts == [(3, 4, 3), (3, 5, 3), (4, 5, 4)]
    assert calls["matmul_desc_create"][0]["compute_type"].name == "COMPUTE_32F"
    assert blas.cublasLt.matmul_heuristic_result_dtype.fields["algo"][1] == 0


def test_cudnn(monkeypatch):
    dnn = pytest.importorskip("partita_cuda.driver.dnn")
    graph = dnn.cudnn.pygraph
    # The graph is really built and validated; only what needs a device is replaced.
    needs_device = """build_operation_graph create_execution_plans deselect_numeric_notes execute
        deselect_behavior_notes deselect_workspace_greater_than check_support build_plans
        validate"""
    mocks = {name: mock.create_autospec(getattr(graph, name)) for name in needs_device.split()}
    for name, replacement in mocks.items():
        monkeypatch.setattr(graph, name, replacement)
    monkeypatch.setattr(dnn.cudnn, "set_stream", mock.create_autospec(dnn.cudnn.set_stream))
    shapes = (1, 8, 5, 6), (4, 8, 3, 3), (1, 4, 5, 6)
    problem = ConvolutionProblem(FLOAT32, *shapes, *[(1, 1)] * 4, allows_tf32=False)
    dnn.Convolution(None, problem, WORKSPACE, 64)([1000, 2000, 3000])
    operands = mocks["execute"].call_args.args[1]
    assert [(list(t.get_stride()), address) for t, address in operands.items()] == [
        ([240, 1, 48, 8], 1000),
        ([72, 1, 24, 8], 2000),
        ([120, 1, 24, 4], 3000),
    ]
    assert dnn.cudnn.numerical_note.TENSOR_CORE in mocks["deselect_numeric_notes"].call_args.args[1]


def test_staged_copies(monkeypatch):
    staging = pytest.importorskip("partita_cuda.driver.staging")
    monkeypatch.setattr(staging.cupyx, "empty_pinned", np.empty)
    calls = record_calls(staging.runtime, monkeypatch, ["memcpyAsync"])
    staging.StagingBuffer().copy_to_device(10**9, np.zeros(3_000_000, np.float32))
    copies = [(call["dst"], call["size"], call["stream"]) for call in calls["memcpyAsync"]]
    assert copies == [(10**9, 2**23, 7), (10**9 + 2**23, 12_000_000 - 2**23, 7)]


@pytest.mark.parametrize("name", ["cupy_gpu", "staging", "nvrtc"])
def test_referenced_cupy_attributes_exist(name):
    module = pytest.importorskip(f"partita_cuda.driver.{name}")
    paths = re.findall(r"(?<![\w.])(?:cupyx?|runtime|nvrtc)(?:\.\w+)+", inspect.getsource(module))
    assert paths
    for root, *attributes in (path.split(".") for path in paths):
        item = getattr(module, root)
        for attribute in attributes:
            item = getattr(item, attribute)
