"""The implementation of `Gpu` on CuPy."""

import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import cupy
import cupyx
import numpy as np
from cachetools import LRUCache

from partita.errors import InvalidArgument
from partita.utils.locks import defer_fork
from partita.utils.properties import cached_property
from partita_cuda.codegen.writer import ENTRY_POINT
from partita_cuda.driver.nvrtc import compile_kernel
from partita_cuda.driver.staging import StagingBuffer
from partita_cuda.gpu import ConvolutionProblem, Gpu, LibraryRoutine, MatmulProblem, StreamTask, round_up_size

_LIBRARY_WORKSPACE_BYTES = 64 << 20
_MAX_CACHED_ROUTINES = 1024
_DLPACK_CUDA = 2
_ALIGNMENT = 16  # Kernels load four floats at a time.


@cache
def _get_staging(device_index: int) -> StagingBuffer:
    """Return the device's ring buffer. Every default stream has the handle 0 and synchronizes one device only."""
    return StagingBuffer()


class CupyGpu(Gpu):
    array_module = cupy

    def __init__(self, index: int, memory_limit: int) -> None:
        self._index = index
        device = cupy.cuda.Device(index)
        self.multiprocessor_count = device.attributes["MultiProcessorCount"]
        self._architecture = device.compute_capability
        self._pool = cupy.cuda.MemoryPool()
        with device:
            self._pool.set_limit(size=memory_limit)
            self._staging = _get_staging(index)
            self._capture_stream = cupy.cuda.Stream(non_blocking=True)
        self._workspace_size = min(_LIBRARY_WORKSPACE_BYTES, memory_limit // 8 or _LIBRARY_WORKSPACE_BYTES)
        self._kernels: dict[str, Any] = {}
        self._routines: LRUCache[Hashable, LibraryRoutine | None] = LRUCache(_MAX_CACHED_ROUTINES)

    def select_device(self) -> Any:
        return cupy.cuda.Device(self._index)

    def allocate_memory(self, size: int) -> Any:
        return self._pool.malloc(round_up_size(size) if size < 1 << 26 else size)

    def wrap_memory(self, address: int, size: int) -> Any:
        if address % _ALIGNMENT:
            raise InvalidArgument(f"the bound GPU address is {address:#x}; expected a multiple of {_ALIGNMENT}")
        memory = cupy.cuda.UnownedMemory(address, size, None, self._index)
        return cupy.cuda.MemoryPointer(memory, 0)

    def create_array(self, memory: Any, shape: Sequence[int], dtype: np.dtype) -> Any:
        return cupy.ndarray(shape, dtype, memory)

    def get_address(self, array: Any) -> int:
        return array.data.ptr

    def import_array(self, foreign: Any) -> Any | None:
        array = foreign
        if not isinstance(foreign, cupy.ndarray):
            device = foreign.__dlpack_device__() if hasattr(foreign, "__dlpack_device__") else None
            if device != (_DLPACK_CUDA, self._index):
                return None
            array = cupy.from_dlpack(foreign)  # The producer synchronizes with the current stream.
        if array.data.device_id != self._index and array.size:
            return None
        is_usable = array.flags.c_contiguous and not array.data.ptr % _ALIGNMENT
        return array if is_usable else array.copy()

    def copy_to_device(self, address: int, data: np.ndarray) -> None:
        self._staging.copy_to_device(address, data)

    def copy_to_host(self, address: int, data: np.ndarray) -> None:
        self._staging.copy_to_host(address, data)

    def allocate_flag(self) -> np.ndarray:
        return cupyx.zeros_pinned(1, np.int32)

    def load_kernels(self, sources: Sequence[str]) -> list[Any]:
        missing = [source for source in dict.fromkeys(sources) if source not in self._kernels]
        with ThreadPoolExecutor(os.cpu_count()) as executor:
            cubins = executor.map(lambda text: compile_kernel(text, self._architecture), missing)
            for source, cubin in zip(missing, cubins, strict=True):
                module = cupy.cuda.Module()
                module.load(cubin)
                self._kernels[source] = module.get_function(ENTRY_POINT)
        return [self._kernels[source] for source in sources]

    def create_launcher(self, kernel: Any, block_count: int, thread_count: int, words: Sequence[int]) -> StreamTask:
        arguments = tuple(map(np.int64, words))
        return lambda: kernel((block_count,), (thread_count,), arguments)

    @cached_property
    def _workspace(self) -> Any:
        return self.allocate_memory(self._workspace_size)

    @cached_property
    def _cublaslt_handle(self) -> int:
        with defer_fork():
            from nvmath.bindings import cublasLt

        handle = cublasLt.create()
        weakref.finalize(self, cublasLt.destroy, handle).atexit = False
        return handle

    @cached_property
    def _cudnn_handle(self) -> Any:
        with defer_fork():
            import cudnn

        handle = cudnn.create_handle()
        weakref.finalize(self, cudnn.destroy_handle, handle).atexit = False
        return handle

    def plan_matmul(self, problem: MatmulProblem) -> LibraryRoutine | None:
        with defer_fork():
            from nvmath.bindings import cublasLt

            from partita_cuda.driver.blas import Matmul

        def create_routine() -> LibraryRoutine | None:
            try:
                routine = Matmul(self._cublaslt_handle, problem, self._workspace, self._workspace_size)
            except cublasLt.cuBLASLtError:
                return None
            return routine if routine.is_supported else None

        return self._get_routine(problem, create_routine)

    def plan_convolution(self, problem: ConvolutionProblem) -> LibraryRoutine | None:
        with defer_fork():
            import cudnn

            from partita_cuda.driver.dnn import Convolution

        def create_routine() -> LibraryRoutine | None:
            try:
                return Convolution(self._cudnn_handle, problem, self._workspace, self._workspace_size)
            except cudnn.cudnnGraphNotSupportedError:
                return None

        return self._get_routine(problem, create_routine)

    def _get_routine(self, problem: Hashable, create_routine: Callable[[], Any]) -> LibraryRoutine | None:
        if problem not in self._routines:
            self._routines[problem] = create_routine()
        return self._routines[problem]

    def capture_graph(self, task: StreamTask) -> StreamTask:
        with self._capture_stream as stream:
            stream.begin_capture()
            try:
                task()
            finally:
                graph = stream.end_capture()
        return graph.launch

    def synchronize_stream(self) -> None:
        cupy.cuda.get_current_stream().synchronize()
