"""An implementation of `Gpu` that runs the generated CUDA C++ on the host.

Each thread of a block is a fiber. A warp runs until it blocks, so a missing barrier gives a wrong result and a
divergent one aborts. NumPy emulates cuBLASLt and cuDNN. Alignment of vector loads is checked; tensor cores and memory
ordering between blocks are not covered.
"""

import contextlib
import ctypes
import functools
import itertools
import re
import subprocess
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from partita_cuda.codegen.writer import ENTRY_POINT, PRELUDE
from partita_cuda.gpu import Gpu

_HEADER = Path(__file__).with_name("emulator.h").read_text("utf-8")
_kernels = {}


def _compile_kernels(sources):
    parts = [_HEADER, PRELUDE]
    for index, source in enumerate(sources):
        text = source.removeprefix(PRELUDE).replace(ENTRY_POINT, f"kernel{index}")
        count = len(re.findall(r", i64 a\d+", text))
        call = ", ".join(["(i64*)w[0]", *(f"w[{position + 1}]" for position in range(count))])
        synchronizes = int("__syncthreads" in text or "reduce_lanes" in text or "reduce_block" in text)
        parts += [
            text,
            f'extern "C" void launch{index}(int blocks, int threads, const i64* words) {{',
            f"  arguments = words, body = [](const i64* w) {{ kernel{index}({call}); }};",
            f"  launch_grid(blocks, threads, {synchronizes});",
            "}",
        ]
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "kernels.so")
        flags = ["-w", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC"]
        command = ["g++", *flags, "-o", library, "-x", "c++", "-"]
        subprocess.run(command, input="\n".join(parts), text=True, check=True)
        loaded = ctypes.PyDLL(str(library))
    _kernels.update((text, loaded[f"launch{index}"]) for index, text in enumerate(sources))


class DeviceArray(np.ndarray):
    """Distinguished from a host array by its type."""


class _DeviceFunctions:
    """NumPy's functions, with their results on the device."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        item = getattr(self._module, name)
        if not callable(item):
            return _DeviceFunctions(item)
        return lambda *arguments, **options: item(*arguments, **options).view(DeviceArray)


class _Memory:
    def __init__(self, size):
        raw = np.full(size + 256, 0xFF, np.uint8)  # Uninitialized memory reads as NaN.
        self.bytes = raw[-raw.ctypes.data % 256 :][:size]
        self.ptr = raw.ctypes.data + -raw.ctypes.data % 256


def _view_memory(address, dtype, shape, strides=None):
    dtype = np.dtype(dtype)
    strides = strides or [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=[s * dtype.itemsize for s in strides])


class EmulatedGpu(Gpu):
    multiprocessor_count = 2
    array_module = _DeviceFunctions(np)

    def __init__(self, memory_limit=0):
        self.memory_limit, self.used_bytes = memory_limit, 0
        self.sources, self.problems = [], []
        self.download_count = self.capture_count = self.replay_count = 0
        self._captured_tasks = None

    def select_device(self):
        return contextlib.nullcontext()

    def allocate_memory(self, size):
        assert self._captured_tasks is None, "allocation during capture"
        if self.memory_limit and self.used_bytes + size > self.memory_limit:
            raise MemoryError(f"{size} more bytes exceed memory_limit {self.memory_limit}")
        memory = _Memory(size)
        self.used_bytes += size
        weakref.finalize(memory, lambda: setattr(self, "used_bytes", self.used_bytes - size))
        return memory

    def wrap_memory(self, address, size):
        return SimpleNamespace(ptr=address, bytes=_view_memory(address, np.dtype(np.uint8), (size,)))

    def create_array(self, memory, shape, dtype):
        array = memory.bytes.view(dtype).reshape(shape).view(DeviceArray)
        array.memory = memory
        return array

    def get_address(self, array):
        assert isinstance(array, DeviceArray)
        return array.ctypes.data

    def import_array(self, foreign):
        if not isinstance(foreign, DeviceArray):
            return None
        return foreign if foreign.flags.c_contiguous else foreign.copy(order="C")

    def copy_to_device(self, address, data):
        assert self._captured_tasks is None, "copy during capture"
        assert data.flags.c_contiguous
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def copy_to_host(self, address, data):
        self.download_count += 1
        ctypes.memmove(data.ctypes.data, address, data.nbytes)

    def allocate_flag(self):
        return np.zeros(1, np.int32)

    def load_kernels(self, sources):
        self.sources += sources
        if missing := [source for source in dict.fromkeys(sources) if source not in _kernels]:
            _compile_kernels(missing)
        return [_kernels[source] for source in sources]

    def _enqueue_task(self, task, *arguments):
        if self._captured_tasks is None:
            task(*arguments)
        else:
            self._captured_tasks.append(functools.partial(task, *arguments))

    def create_launcher(self, kernel, block_count, thread_count, words):
        word_array = (ctypes.c_int64 * len(words))(*words)
        return lambda: self._enqueue_task(kernel, block_count, thread_count, word_array)

    def plan_matmul(self, problem):
        self.problems.append(problem)

        def compute_matmul(addresses):
            assert not any(address % 256 for address in addresses)
            left, right = (
                _view_memory(
                    address,
                    problem.dtype,
                    (problem.batch_count, matrix.rows, matrix.columns),
                    (matrix.batch_stride, matrix.row_stride, matrix.column_stride),
                ).astype(np.float32)
                for address, matrix in zip(addresses, (problem.left, problem.right), strict=False)
            )
            result = left @ right
            if problem.has_bias:
                result += _view_memory(addresses[3], np.float32, result.shape[-1:])
            _view_memory(addresses[2], np.float32, result.shape)[...] = result

        return functools.partial(self._enqueue_task, compute_matmul)

    def plan_convolution(self, problem):
        self.problems.append(problem)

        def compute_convolution(addresses):
            shapes = problem.input_shape, problem.filter_shape, problem.output_shape
            dtypes = problem.dtype, problem.dtype, np.dtype(np.float32)
            x, w, y = (
                _view_memory(address, dtype, (n, *spatial, channels))
                for address, dtype, (n, channels, *spatial) in zip(addresses, dtypes, shapes, strict=True)
            )
            pads = zip(problem.pad_begin, problem.pad_end, strict=True)
            x = np.pad(x.astype(np.float32), [(0, 0), *pads, (0, 0)])
            groups, accumulator = x.shape[-1] // w.shape[-1], 0
            for taps in itertools.product(*map(range, w.shape[1:-1])):
                axes = zip(taps, problem.dilations, problem.strides, y.shape[1:], strict=False)
                window = x[:, *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)]
                filters = w[:, *taps].astype(np.float32).reshape(groups, -1, w.shape[-1])
                window = window.reshape(*y.shape[:-1], groups, -1)
                accumulator += np.einsum("...gc,gfc->...gf", window, filters)
            y[...] = accumulator.reshape(y.shape)

        return functools.partial(self._enqueue_task, compute_convolution)

    def capture_graph(self, task):
        self.capture_count += 1
        self._captured_tasks = recorded = []
        task()
        self._captured_tasks = None

        def replay_graph():
            self.replay_count += 1
            for queued_task in recorded:
                queued_task()

        return replay_graph

    def synchronize_stream(self):
        assert self._captured_tasks is None, "synchronisation during capture"
