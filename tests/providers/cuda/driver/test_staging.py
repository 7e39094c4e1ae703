"""Staged uploads to several fake devices, whose copies run only at synchronization."""

import ctypes
from collections import defaultdict
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

cupy = pytest.importorskip("cupy")
cupy_gpu = pytest.importorskip("partita_cuda.driver.cupy_gpu")
staging = pytest.importorskip("partita_cuda.driver.staging")

RING_SIZE = 1024


@pytest.fixture(autouse=True)
def fake_devices(monkeypatch):
    pending_copies, device_stack = defaultdict(list), [0]

    def create_device(index):
        device = mock.MagicMock()
        device.__enter__.side_effect = lambda: device_stack.append(index)
        device.__exit__.side_effect = lambda *_: device_stack.__delitem__(-1)
        return device

    def enqueue_copy(target, source, size, kind, stream):
        pending_copies[device_stack[-1]].append((target, source, size))

    def synchronize_stream():
        for copy in pending_copies.pop(device_stack[-1], ()):
            ctypes.memmove(*copy)

    default_stream = SimpleNamespace(ptr=0, synchronize=synchronize_stream)
    monkeypatch.setattr(cupy.cuda, "Device", create_device)
    monkeypatch.setattr(cupy.cuda, "MemoryPool", mock.Mock())
    monkeypatch.setattr(cupy.cuda, "Stream", mock.Mock())
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: default_stream)
    monkeypatch.setattr(staging.runtime, "memcpyAsync", enqueue_copy)
    monkeypatch.setattr(staging.cupyx, "empty_pinned", mock.Mock(side_effect=np.empty))
    monkeypatch.setattr(staging, "_RING_BYTES", RING_SIZE)
    monkeypatch.setattr(cupy_gpu, "_get_staging", cache(cupy_gpu._get_staging.__wrapped__))


@pytest.mark.parametrize("second_index", [0, 1])
def test_wrapping_the_ring_preserves_a_pending_upload(second_index):
    gpus = [cupy_gpu.CupyGpu(index, 0) for index in (0, second_index)]
    device_memory = np.zeros((2, RING_SIZE), np.uint8)
    for value, (gpu, row) in enumerate(zip(gpus, device_memory, strict=True), 1):
        with gpu.select_device():
            gpu.copy_to_device(row.ctypes.data, np.full(RING_SIZE, value, np.uint8))
    for gpu in gpus:
        with gpu.select_device():
            gpu.synchronize_stream()
    assert [set(row) for row in device_memory] == [{1}, {2}]


def test_one_ring_is_allocated_per_device():
    for index in (0, 1, 0, 1):
        cupy_gpu.CupyGpu(index, 0)
    assert staging.cupyx.empty_pinned.call_count == 2
