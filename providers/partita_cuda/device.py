"""The runtime's `Device` interface for a CUDA GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.errors import InvalidArgument, NodeFailed
from partita.provider import Device
from partita.utils.locks import defer_fork
from partita.utils.properties import cached_property
from partita.utils.signals import reraise_signal_exception
from partita_cuda.gpu import Gpu


class CudaDevice(Device):
    kind = "cuda"
    memory_limit = 0  # Bytes; 0 for none.

    @cached_property
    def gpu(self) -> Gpu:
        with defer_fork():
            from partita_cuda.driver.cupy_gpu import CupyGpu

        return CupyGpu(self.index, self.memory_limit)

    def upload(self, array: np.ndarray) -> Any:
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            actual = getattr(array, "dtype", type(array).__name__)
            raise InvalidArgument(f"cannot copy a value of type {actual} to a CUDA device; expected a numeric tensor")
        gpu = self.gpu
        with gpu.select_device():
            try:
                memory = gpu.allocate_memory(array.nbytes)
            except MemoryError as error:
                reraise_signal_exception(error)
                raise create_out_of_memory_error(error) from None
            gpu.copy_to_device(memory.ptr, np.ascontiguousarray(array))
            return gpu.create_array(memory, array.shape, array.dtype)

    def download(self, buffer: Any) -> np.ndarray:
        result = np.empty(buffer.shape, buffer.dtype)
        with self.gpu.select_device():
            self.gpu.copy_to_host(self.gpu.get_address(buffer), result)
        return result

    def copy(self, buffer: Any) -> Any:
        with self.gpu.select_device():
            return buffer.copy()

    def adopt(self, foreign: object) -> Any | None:
        if type(foreign) is np.ndarray:
            return None
        with self.gpu.select_device():
            return self.gpu.import_array(foreign)

    def address(self, buffer: Any) -> int:
        return self.gpu.get_address(buffer)

    def view(self, address: int, shape: Sequence[int], dtype: np.dtype) -> Any:
        with self.gpu.select_device():
            return self.gpu.create_array(self.gpu.wrap_memory(address, math.prod(shape) * dtype.itemsize), shape, dtype)

    def synchronize(self) -> None:
        with self.gpu.select_device():
            self.gpu.synchronize_stream()


def create_out_of_memory_error(error: MemoryError) -> NodeFailed:
    advice = "feed smaller inputs, free GPU memory or raise gpu_mem_limit"
    return NodeFailed(f"the GPU is out of memory; {advice}. {error}")
