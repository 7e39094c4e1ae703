"""`SparseTensor`: construction, validation and format conversion."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from partita.errors import InvalidArgument
from partita.ir import dtypes
from partita.ir.containers import SparseValue
from partita.sparse import layouts
from partita.sparse.layouts import Blocks, Coo, Coordinates, Csr, Layout, OrtSparseFormat
from partita.utils.locks import defer_fork
from partita.utils.masked_arrays import to_unmasked_array
from partita.utils.signals import reraise_signal_exception

View = TypeVar("View", bound=Layout)


class SparseTensor(SparseValue):
    """A tensor that stores only some elements. The others are zero, or "" for strings.

    Unless `copy` is set, constructors borrow their arrays and keep them alive. Entries may be in any order, and entries
    with equal coordinates are summed.
    """

    def __init__(self, dense_shape: Sequence[int], values: np.ndarray, layout: Layout) -> None:
        self.shape = _parse_shape(dense_shape)
        self.dtype, self.layout, self._values = values.dtype, layout, values
        self.validate_indices()
        if self.dtype == dtypes.STRING:
            coordinates, _ = self.get_entries()
            order, is_first = _sort_coordinates(coordinates, values.size)
            if not is_first.all():
                index = order[~is_first].min()
                raise InvalidArgument(f"index {index} is a duplicate; a string tensor requires unique indices")

    @classmethod
    def sparse_coo_from_numpy(
        cls, dense_shape: Sequence[int], values: Any, coo_indices: Any, ort_device: Any = None, *, copy: bool = False
    ) -> SparseTensor:
        """Create a COO tensor from row-major offsets, or from one row of coordinates per value."""
        stored_values, indices = (_convert_values(values, ort_device, copy), _convert_indices(coo_indices, copy))
        # onnxruntime also accepts the coordinates of a matrix as a flat array.
        if len(dense_shape) == 2 and stored_values.size and indices.shape == (2 * stored_values.size,):
            indices = indices.reshape(-1, 2)
        return cls(dense_shape, stored_values, Coo(indices))

    @classmethod
    def sparse_csr_from_numpy(
        cls,
        dense_shape: Sequence[int],
        values: Any,
        inner_indices: Any,
        outer_indices: Any,
        ort_device: Any = None,
        *,
        copy: bool = False,
    ) -> SparseTensor:
        """Create a CSR matrix. `inner_indices` are columns, and `outer_indices` are row offsets."""
        layout = Csr(_convert_indices(inner_indices, copy), _convert_indices(outer_indices, copy))
        return cls(dense_shape, _convert_values(values, ort_device, copy), layout)

    @classmethod
    def blocksparse_from_numpy(
        cls, dense_shape: Sequence[int], values: Any, indices: Any, ort_device: Any = None, *, copy: bool = False
    ) -> SparseTensor:
        """Create a block-sparse matrix from `values` of shape [height, width, blocks] and `indices` of [2, blocks]."""
        stored_values, block_indices = _convert_values(values, ort_device, copy), _convert_indices(indices, copy)
        if stored_values.size == block_indices.size == 0:
            stored_values = stored_values if stored_values.ndim == 3 else stored_values.reshape(1, 1, 0)
            block_indices = block_indices.reshape(2, 0)
        return cls(dense_shape, stored_values, Blocks(block_indices))

    @classmethod
    def from_dense(cls, array: Any) -> SparseTensor:
        """Copy a dense array to COO format, with linear indices."""
        dense = _convert_values(array, None, copy=False)
        flat = dense.reshape(-1)
        stored = np.flatnonzero(flat != _get_zero(flat.dtype))
        return cls.sparse_coo_from_numpy(dense.shape, flat[stored], stored)

    @classmethod
    def from_scipy(cls, matrix: Any, *, copy: bool = False) -> SparseTensor:
        """Convert a SciPy array. CSR stays CSR, BSR becomes the block format, and other formats become COO."""
        if not is_scipy_sparse(matrix):
            raise InvalidArgument(f"matrix has type {type(matrix).__name__}; expected a SciPy sparse array")
        shape = matrix.shape
        if matrix.format == "csr" and len(shape) == 2:
            count = matrix.nnz  # SciPy's arrays may have unused capacity.
            arrays = matrix.data[:count], matrix.indices[:count], matrix.indptr
            return cls.sparse_csr_from_numpy(shape, *arrays, copy=copy)
        if matrix.format == "bsr":
            count = matrix.indptr[-1]
            block_indices = np.stack(Csr(matrix.indices[:count], matrix.indptr).compute_coordinates((), ()))
            blocks = matrix.data[:count].transpose(1, 2, 0)
            return cls.blocksparse_from_numpy(shape, blocks, _narrow_indices(block_indices), copy=copy)
        matrix = matrix.tocoo()
        return cls.sparse_coo_from_numpy(shape, matrix.data, np.stack(matrix.coords, 1), copy=copy)

    @classmethod
    def from_proto(
        cls, proto: onnx.SparseTensorProto, read: Callable[[onnx.TensorProto], np.ndarray] = numpy_helper.to_array
    ) -> SparseTensor:
        try:
            values = read(proto.values)
            indices: Any = read(proto.indices) if proto.indices.data_type else ()
        except (ValueError, TypeError, KeyError) as error:
            reraise_signal_exception(error)
            raise InvalidArgument(f"the sparse tensor's data is damaged: {error}") from None
        return cls.sparse_coo_from_numpy(tuple(proto.dims), values, indices)

    def values(self) -> np.ndarray:
        """Return the stored values, read-only."""
        return self._values

    def format(self) -> OrtSparseFormat:
        return self.layout.format

    def dense_shape(self) -> list[int]:
        return list(self.shape)

    def data_type(self) -> str:
        proto = helper.make_sparse_tensor_type_proto(dtypes.to_onnx(self.dtype), None)
        return dtypes.format_type(proto)

    def device_name(self) -> str:
        return "cpu"

    def as_coo_view(self) -> Coo:
        return self._require_layout(Coo)

    def as_csrc_view(self) -> Csr:
        return self._require_layout(Csr)

    def as_blocksparse_view(self) -> Blocks:
        return self._require_layout(Blocks)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The element count of the dense tensor."""
        return math.prod(self.shape)

    def validate_indices(self) -> None:
        """Validate the indices, which their owner may have modified if they are borrowed."""
        self.layout.validate_indices(self.shape, self._values.shape)

    def get_entries(self) -> tuple[Coordinates, np.ndarray]:
        """Return the coordinates along each axis, and the flattened values."""
        self.validate_indices()
        return self.layout.compute_coordinates(self.shape, self._values.shape), self._values.reshape(-1)

    def copy(self) -> SparseTensor:
        layout = type(self.layout)(*(_make_read_only(array, True) for array in self.layout.arrays))
        return SparseTensor(self.shape, _make_read_only(self._values, True), layout)

    def to_dense(self) -> np.ndarray:
        coordinates, values = self.get_entries()
        dense = np.zeros(self.shape, self.dtype)
        flat, offsets = (dense.reshape(-1), _linearize_coordinates(coordinates, self.shape, values.size))
        if self.dtype == dtypes.STRING:
            flat[:] = ""
            flat[offsets] = values
        else:
            np.add.at(flat, offsets, values)
        return dense

    def to_coo(self, *, linear: bool = False) -> SparseTensor:
        """Return a COO copy. Like the other conversions, it is sorted and has no duplicates."""
        coordinates, values = self._sum_duplicates()
        if linear or not self.shape:
            indices = _linearize_coordinates(coordinates, self.shape, values.size)
        else:
            indices = np.stack(coordinates, 1)
        return self.sparse_coo_from_numpy(self.shape, values, indices)

    def to_csr(self) -> SparseTensor:
        row_count, _ = layouts.get_matrix_shape("CSR", self.shape)
        (rows, columns), values = self._sum_duplicates()
        outer = np.searchsorted(rows, np.arange(row_count + 1))
        return self.sparse_csr_from_numpy(self.shape, values, columns, outer)

    def to_blocksparse(self, block_shape: Sequence[int]) -> SparseTensor:
        layouts.compute_block_grid(self.shape, block := _parse_shape(block_shape))
        (rows, columns), values = self._sum_duplicates()
        block_indices = np.stack([rows // block[0], columns // block[1]])
        block_indices, block_numbers = np.unique(block_indices, axis=1, return_inverse=True)
        blocks = np.full((*block, block_indices.shape[1]), _get_zero(self.dtype), self.dtype)
        blocks[rows % block[0], columns % block[1], block_numbers.reshape(-1)] = values
        return self.blocksparse_from_numpy(self.shape, blocks, _narrow_indices(block_indices))

    def to_scipy(self, *, copy: bool = True) -> Any:
        """Return a `coo_array`, `csr_array` or `bsr_array`. Without `copy` it may be read-only."""
        with defer_fork():
            from scipy import sparse

        if self.dtype.kind not in "biufc" or self.dtype == dtypes.FLOAT16 or not self.shape:
            raise InvalidArgument(f"SciPy has no sparse array for {self!r}")
        self.validate_indices()
        layout, values = self.layout, self._values
        if isinstance(layout, Coo):
            coordinates = layout.compute_coordinates(self.shape, values.shape)
            return sparse.coo_array((values, coordinates), self.shape, copy=copy)
        if isinstance(layout, Csr):
            arrays = (values, *layout.arrays) if values.size else self.shape
            return sparse.csr_array(arrays, self.shape, self.dtype, copy=copy)
        rows, columns = layout.arrays[0]
        order = np.argsort(rows, kind="stable")
        outer = np.searchsorted(rows[order], np.arange(self.shape[0] // values.shape[0] + 1))
        blocks = np.ascontiguousarray(values.transpose(2, 0, 1)[order])
        return sparse.bsr_array((blocks, columns[order], outer), self.shape)

    def to_proto(self, name: str = "") -> onnx.SparseTensorProto:
        """Return a proto with sorted int64 indices, as ONNX's checker requires."""
        coo = self.to_coo(linear=self.size < 2**63)
        values = numpy_helper.from_array(coo.values(), name)
        indices = numpy_helper.from_array(coo.as_coo_view().indices())
        return helper.make_sparse_tensor(values, indices, self.shape)

    def __repr__(self) -> str:
        kind = f"{dtypes.get_name(self.dtype)}{list(self.shape)}"
        return f"SparseTensor({kind}, {self.layout.name}, {self._values.size} values)"

    def _require_layout(self, kind: type[View]) -> View:
        if not isinstance(self.layout, kind):
            raise InvalidArgument(f"{self!r} is not in the {kind.name} format; convert it first")
        return self.layout

    def _sum_duplicates(self) -> tuple[Coordinates, np.ndarray]:
        coordinates, values = self.get_entries()
        order, is_first = _sort_coordinates(coordinates, values.size)
        values, unique_order = values[order], order[is_first]
        if not is_first.all():
            values = np.add.reduceat(values, np.flatnonzero(is_first), dtype=self.dtype)
        return tuple(axis[unique_order].astype(np.int64, copy=False) for axis in coordinates), values


def is_scipy_sparse(value: object) -> bool:
    """Check for a SciPy sparse array without importing SciPy: if it is not imported, no such array exists."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(value)


def to_sparse_tensor(value: Any) -> SparseTensor | None:
    """Return `value` as a `SparseTensor`, or None if it is not sparse."""
    if isinstance(value, SparseTensor):
        return value
    return SparseTensor.from_scipy(value) if is_scipy_sparse(value) else None


def _parse_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError as error:
        reraise_signal_exception(error)
        raise InvalidArgument(f"the shape is {shape!r}; expected a sequence of integers") from None
    if not all(0 <= size < 2**63 for size in sizes):
        raise InvalidArgument(f"the shape is {list(sizes)}; expected non-negative sizes below 2**63")
    return sizes


def _get_zero(dtype: np.dtype) -> Any:
    return "" if dtype == dtypes.STRING else np.zeros((), dtype)


def _make_read_only(array: np.ndarray, copy: bool) -> np.ndarray:
    view = (array.copy() if copy else array).view()
    view.flags.writeable = False
    return view


def _convert_values(value: Any, device: Any, copy: bool) -> np.ndarray:
    kind = getattr(device, "kind", device)
    if isinstance(kind, str) and kind.lower() != "cpu":
        raise InvalidArgument(f"ort_device is {kind!r}; expected 'cpu' for a sparse tensor")
    array = to_unmasked_array(value, "values")
    if array.dtype.kind in "OSUT":
        items = [x.decode() if isinstance(x, bytes) else x for x in array.ravel().tolist()]
        if invalid_items := [item for item in items if not isinstance(item, str)]:
            raise InvalidArgument(f"values contains {invalid_items[0]!r}; expected numbers or strings")
        return _make_read_only(np.array(items, object).reshape(array.shape), False)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    try:
        dtypes.to_onnx(array.dtype)
    except (KeyError, ValueError) as error:
        reraise_signal_exception(error)
        raise InvalidArgument(f"values has dtype {array.dtype}, which has no ONNX element type") from None
    return _make_read_only(array, copy)


def _convert_indices(value: Any, copy: bool) -> np.ndarray:
    array = to_unmasked_array(value, "indices")
    if array.size and array.dtype.kind not in "iu":
        raise InvalidArgument(f"indices has dtype {array.dtype}; expected an integer dtype")
    is_usable = array.dtype in (dtypes.INT32, dtypes.INT64)
    return _make_read_only(array, copy) if is_usable else _make_read_only(array.astype(np.int64), False)


def _narrow_indices(block_indices: np.ndarray) -> np.ndarray:
    """Convert to int32, onnxruntime's type for block indices, if all are in range."""
    return block_indices.astype(np.int32) if block_indices.max(initial=0) < 2**31 else block_indices


def _linearize_coordinates(coordinates: Coordinates, shape: tuple[int, ...], count: int) -> np.ndarray:
    if math.prod(shape) >= 2**63:
        raise InvalidArgument(f"the shape is {list(shape)}; linear indices require fewer than 2**63 elements")
    offsets = np.zeros(count, np.int64)
    for indices, size in zip(coordinates, shape, strict=True):
        offsets = offsets * size + indices
    return offsets


def _sort_coordinates(coordinates: Coordinates, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row-major permutation of the entries, and a mask of the first entry at each coordinate."""
    order = np.lexsort(coordinates[::-1]) if coordinates else np.arange(count)
    is_first = np.arange(count) == 0
    for axis in coordinates:
        is_first[1:] |= np.diff(axis[order]) != 0
    return order, is_first
