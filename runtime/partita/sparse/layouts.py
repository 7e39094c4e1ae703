"""The index layouts of sparse tensors. Each also serves as onnxruntime's view of that format."""

from __future__ import annotations

import enum
import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from partita.errors import InvalidArgument

Sizes = tuple[int, ...]
Coordinates = tuple[np.ndarray, ...]  # For each axis, the coordinate of every stored value.


class OrtSparseFormat(enum.IntEnum):
    ORT_SPARSE_UNDEFINED = 0
    ORT_SPARSE_COO = 1
    ORT_SPARSE_CSRC = 2
    ORT_SPARSE_BLOCK_SPARSE = 4


class Layout(ABC):
    format: ClassVar[OrtSparseFormat]
    name: ClassVar[str]

    def __init__(self, *arrays: np.ndarray) -> None:
        self.arrays = arrays

    @abstractmethod
    def validate_indices(self, shape: Sizes, values_shape: Sizes) -> None:
        """Raise for the first index that is inconsistent with the dense `shape` or with `values_shape`."""

    @abstractmethod
    def compute_coordinates(self, shape: Sizes, values_shape: Sizes) -> Coordinates:
        """Return the coordinates in the order of the flattened values."""


class Coo(Layout):
    format, name = OrtSparseFormat.ORT_SPARSE_COO, "coo"

    def indices(self) -> np.ndarray:
        """Return row-major offsets of shape [count], or coordinates of shape [count, rank]."""
        return self.arrays[0]

    def validate_indices(self, shape: Sizes, values_shape: Sizes) -> None:
        count, indices = _count_values(values_shape), self.indices()
        if indices.shape == (count,):
            _check_bounds("index", indices, math.prod(shape))
        elif indices.shape == (count, len(shape)):
            _check_coordinates("index", indices.T, shape)
        else:
            raise InvalidArgument(
                f"indices has shape {list(indices.shape)}; expected [{count}] or [{count}, {len(shape)}]"
            )

    def compute_coordinates(self, shape: Sizes, values_shape: Sizes) -> Coordinates:
        remainder = self.indices()
        if remainder.ndim == 2:
            return tuple(remainder.T)
        axes, remainder = [], remainder.astype(np.int64, copy=False)
        for size in reversed(shape[1:]):  # np.unravel_index rejects shapes of more than 2**63 elements.
            remainder, index = np.divmod(remainder, max(size, 1))
            axes.append(index)
        return (remainder, *reversed(axes)) if shape else ()


class Csr(Layout):
    format, name = OrtSparseFormat.ORT_SPARSE_CSRC, "csr"

    def inner(self) -> np.ndarray:
        """Return the column of each value."""
        return self.arrays[0]

    def outer(self) -> np.ndarray:
        """Return each row's start offset, followed by the value count. It may be empty if there are no values."""
        return self.arrays[1]

    def validate_indices(self, shape: Sizes, values_shape: Sizes) -> None:
        rows, columns = get_matrix_shape("CSR", shape)
        count, inner, outer = _count_values(values_shape), self.inner(), self.outer()
        if inner.shape != (count,):
            raise InvalidArgument(f"inner_indices has shape {list(inner.shape)}; expected [{count}], one per value")
        if count == outer.size == 0:
            return
        if outer.shape != (rows + 1,):
            raise InvalidArgument(f"outer_indices has shape {list(outer.shape)}; expected [{rows + 1}] for {rows} rows")
        if outer[0] != 0:
            raise InvalidArgument(f"row offset 0 is {outer[0]}; expected 0")
        if (is_invalid := (outer[1:] < outer[:-1]) | (outer[1:] > count)).any():
            index = int(is_invalid.argmax()) + 1
            raise InvalidArgument(f"row offset {index} is {outer[index]}; expected {outer[index - 1]} to {count}")
        if outer[-1] != count:
            raise InvalidArgument(f"row offset {rows} is {outer[-1]}; expected {count}, the number of values")
        _check_bounds("column index", inner, columns)

    def compute_coordinates(self, shape: Sizes, values_shape: Sizes) -> Coordinates:
        lengths = np.diff(self.outer())
        return np.repeat(np.arange(lengths.size), lengths), self.inner()


class Blocks(Layout):
    """The values have the shape [height, width, blocks]."""

    format, name = OrtSparseFormat.ORT_SPARSE_BLOCK_SPARSE, "block"

    def indices(self) -> np.ndarray:
        """Return the row and column of each block, in units of blocks, with the shape [2, blocks]."""
        return self.arrays[0]

    def validate_indices(self, shape: Sizes, values_shape: Sizes) -> None:
        if len(values_shape) != 3:
            raise InvalidArgument(f"values has shape {list(values_shape)}; expected [height, width, blocks]")
        grid, count = compute_block_grid(shape, values_shape[:2]), values_shape[2]
        if self.indices().shape != (2, count):
            raise InvalidArgument(f"indices has shape {list(self.indices().shape)}; expected [2, {count}]")
        _check_coordinates("block index", self.indices(), grid)

    def compute_coordinates(self, shape: Sizes, values_shape: Sizes) -> Coordinates:
        height, width, _ = values_shape
        block_rows, block_columns = self.indices().astype(np.int64)
        rows = block_rows * height + np.arange(height)[:, None, None]
        columns = block_columns * width + np.arange(width)[:, None]
        return np.broadcast_to(rows, values_shape).ravel(), np.broadcast_to(columns, values_shape).ravel()


def get_matrix_shape(kind: str, shape: Sizes) -> tuple[int, int]:
    if len(shape) != 2:
        raise InvalidArgument(f"dense_shape is {list(shape)}; expected rank 2 for the {kind} format")
    return shape[0], shape[1]


def compute_block_grid(shape: Sizes, block: Sizes) -> tuple[int, int]:
    """Return the shape of the matrix in units of blocks."""
    rows, columns = get_matrix_shape("block", shape)
    if len(block) != 2 or min(block) < 1 or rows % block[0] or columns % block[1]:
        raise InvalidArgument(f"the block shape is {list(block)}; expected divisors of dense_shape {list(shape)}")
    return rows // block[0], columns // block[1]


def _count_values(values_shape: Sizes) -> int:
    if len(values_shape) != 1:
        raise InvalidArgument(f"values has shape {list(values_shape)}; expected rank 1")
    return values_shape[0]


def _find_out_of_bounds(indices: np.ndarray, limit: int) -> int | None:
    if not indices.size or (int(indices.min()) >= 0 and int(indices.max()) < limit):
        return None
    return int(((indices < 0) | (indices >= limit)).argmax())


def _check_bounds(description: str, indices: np.ndarray, limit: int) -> None:
    if (index := _find_out_of_bounds(indices, limit)) is not None:
        raise InvalidArgument(f"{description} {index} is {indices[index]}, outside [0, {limit})")


def _check_coordinates(description: str, axes: np.ndarray, shape: Sizes) -> None:
    if invalid_indices := [index for index in map(_find_out_of_bounds, axes, shape) if index is not None]:
        index = min(invalid_indices)
        raise InvalidArgument(f"{description} {index} is {axes[:, index].tolist()}, outside {list(shape)}")
