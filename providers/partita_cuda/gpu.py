"""The provider's interface to the hardware. CuPy implements it, and so does the emulator in the tests."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

StreamTask = Callable[[], None]  # Enqueues work on the current stream.
LibraryRoutine = Callable[[Sequence[int]], None]  # Enqueues a library call, given its operands' addresses.


@dataclass(frozen=True)
class MatrixLayout:
    """Strides are in elements. Either `row_stride` or `column_stride` is 1."""

    rows: int
    columns: int
    row_stride: int
    column_stride: int
    batch_stride: int


@dataclass(frozen=True)
class MatmulProblem:
    """Operands: left, right, the float32 result in row-major order, and a bias row if `has_bias`."""

    dtype: np.dtype
    batch_count: int
    left: MatrixLayout
    right: MatrixLayout
    has_bias: bool
    allows_tf32: bool


@dataclass(frozen=True)
class ConvolutionProblem:
    """Operands: input and filters of `dtype`, and a float32 result; dense, with channels last.

    Shapes are given channels first, and have two or three spatial axes.
    """

    dtype: np.dtype
    input_shape: tuple[int, ...]
    filter_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    pad_begin: tuple[int, ...]
    pad_end: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    allows_tf32: bool


class Gpu(ABC):
    """One session's handle to a device. A failed allocation raises MemoryError.

    Work is enqueued on the calling thread's current CuPy stream, which orders it with the caller's own.
    """

    multiprocessor_count: int
    array_module: Any  # A module with NumPy's functions, for this device's arrays.

    @abstractmethod
    def select_device(self) -> AbstractContextManager[Any]:
        """Make this the current device. Every other method must be called in this context."""

    @abstractmethod
    def allocate_memory(self, size: int) -> Any:
        """Allocate `size` bytes. The result has their address as `ptr`, and frees them when it is collected."""

    @abstractmethod
    def wrap_memory(self, address: int, size: int) -> Any:
        """Return an object like that of `allocate`, for memory that the caller owns."""

    @abstractmethod
    def create_array(self, memory: Any, shape: Sequence[int], dtype: np.dtype) -> Any: ...

    @abstractmethod
    def get_address(self, array: Any) -> int: ...

    @abstractmethod
    def import_array(self, foreign: Any) -> Any | None:
        """Return `foreign` as a contiguous, aligned array, copying only if necessary; None if on another device."""

    @abstractmethod
    def copy_to_device(self, address: int, data: np.ndarray) -> None:
        """Enqueue a copy of the contiguous `data`, which may be modified as soon as this returns."""

    @abstractmethod
    def copy_to_host(self, address: int, data: np.ndarray) -> None:
        """Fill the contiguous `data`, after the enqueued work has finished."""

    @abstractmethod
    def allocate_flag(self) -> np.ndarray:
        """Allocate one int32 in host memory, which kernels can write at its host address."""

    @abstractmethod
    def load_kernels(self, sources: Sequence[str]) -> list[Any]:
        """Compile and load the kernel in each of `sources`."""

    @abstractmethod
    def create_launcher(self, kernel: Any, block_count: int, thread_count: int, words: Sequence[int]) -> StreamTask: ...

    @abstractmethod
    def plan_matmul(self, problem: MatmulProblem) -> LibraryRoutine | None:
        """Return None if the library does not support `problem`."""

    @abstractmethod
    def plan_convolution(self, problem: ConvolutionProblem) -> LibraryRoutine | None:
        """Return None if the library does not support `problem`."""

    @abstractmethod
    def capture_graph(self, task: StreamTask) -> StreamTask:
        """Capture `task` as a CUDA graph, without running it, and return the task that replays it."""

    @abstractmethod
    def synchronize_stream(self) -> None: ...


def round_up_size(size: int) -> int:
    """Round up to two significant bits, so that slowly growing sizes fall into few buckets."""
    unit = 1 << max(size.bit_length() - 2, 0)
    return -(-size // unit) * unit
