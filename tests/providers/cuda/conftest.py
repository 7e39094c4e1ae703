"""Tests that take `gpu` run on an emulator and, where there is one, on a real device too."""

import shutil

import pytest

from partita_cuda import gemm_operation
from partita_cuda.device import CudaDevice
from partita_cuda.driver import detection
from tests.support.cuda.emulator import EmulatedGpu


@pytest.fixture
def emulator(monkeypatch):
    """Emulate the GPU, and return a function that lists the emulated devices created so far."""
    if shutil.which("g++") is None:
        pytest.skip("the emulator needs g++")
    gpus = {}

    def get_gpu(device):
        if id(device) not in gpus:
            gpus[id(device)] = device, EmulatedGpu(device.memory_limit)
        return gpus[id(device)][1]

    monkeypatch.setattr(detection, "get_unavailability_reason", lambda device_id: None)
    monkeypatch.setattr(CudaDevice, "gpu", property(get_gpu))
    return lambda: [gpu for _, gpu in gpus.values()]


@pytest.fixture
def hardware():
    if reason := detection.get_unavailability_reason(0):
        pytest.skip(reason)


@pytest.fixture(params=["emulator", "hardware"])
def gpu(request):
    request.getfixturevalue(request.param)


@pytest.fixture(params=["generated", "libraries"])
def gemm_backend(request, monkeypatch):
    """Select generated kernels or libraries. Small GEMMs use the libraries only with lowered thresholds."""
    if request.param == "libraries":
        for name in ("MIN_MATMUL_WORK", "MIN_CONVOLUTION_WORK", "MIN_TENSOR_CORE_WORK"):
            monkeypatch.setattr(gemm_operation, name, 0)
    return request.param
