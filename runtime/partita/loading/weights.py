"""A model's tensors, as read-only arrays whose pages the operating system can reclaim.

Large tensors are mapped from a private, anonymous copy. If the model's own file were mapped, a later write to it would
change results, and a truncation would crash the process.
"""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from partita.errors import InvalidArgument, InvalidGraph, NoSuchFile
from partita.ir import dtypes
from partita.ir.value_info import make_read_only
from partita.loading.files import LFS_POINTER, detect_other_format
from partita.loading.lazy_parser import LazyModelParser
from partita.loading.private_storage import PrivateStorage
from partita.sparse.tensor import SparseTensor
from partita.utils.signals import call_uninterrupted, reraise_signal_exception

_MIN_DETACHED_BYTES = 1 << 10  # A smaller tensor is cheaper to store inline than as a key and an array.
_KEY_PREFIX = "\0"  # No file name contains a null byte.


class WeightStore:
    def __init__(
        self,
        model_file: Path | None,
        model_size: int,
        detached_arrays: Mapping[str, np.ndarray] | None = None,
        lazy_parser: LazyModelParser | None = None,
    ) -> None:
        """Create a store. `detached_arrays` has the data that an earlier `detach_tensors` removed."""
        self._detached_arrays, self._lazy_parser = detached_arrays or {}, lazy_parser
        self._attached: list[tuple[onnx.TensorProto, np.ndarray]] | None = []
        self._model_file = model_file
        self._paths: dict[str, Path] = {}  # By location.
        self._external_files: dict[Path, np.ndarray] = {}
        self._storage = PrivateStorage(2 * model_size)  # The factor allows for alignment padding.
        if not model_size:  # The caller holds the weights in memory anyway.
            self._storage.close()

    def close(self) -> None:
        """End loading. The mappings live as long as their arrays."""
        self._storage.close()
        self._lazy_parser = None

    def detach_tensors(self) -> Mapping[str, np.ndarray]:
        """Replace the data of each large or external tensor read so far with a key, and return the arrays by key."""
        detached_arrays = {}
        for index, (tensor, array) in enumerate(self._attached or ()):
            detached_arrays[key := f"{_KEY_PREFIX}{index}"] = array
            name = tensor.name if isinstance(tensor.name, str) else ""  # It is bytes if it is not UTF-8.
            placeholder = onnx.TensorProto(name=name, dims=tensor.dims, data_type=tensor.data_type)
            tensor.CopyFrom(placeholder)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=key)
        self._detached_arrays, self._attached, self._external_files = detached_arrays, None, {}
        return detached_arrays

    def read_tensor(self, tensor: onnx.TensorProto) -> np.ndarray:
        is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
        if is_external and (array := self._detached_arrays.get(get_detached_key(tensor))) is not None:
            array = array if array.flags.aligned else array.copy()
            array = make_read_only(self._storage.store_array(array))
        else:
            array = self._decode_tensor(tensor)
        is_large = array.nbytes >= _MIN_DETACHED_BYTES and array.dtype != dtypes.STRING
        if self._attached is not None and (is_external or is_large):
            self._attached.append((tensor, array))
        return array

    def _decode_tensor(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:
            if any(size < 0 for size in tensor.dims):
                raise ValueError(f"dims has the negative size {min(tensor.dims)}")
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                array = numpy_helper.to_array(tensor)
            elif self._lazy_parser and (data := self._lazy_parser.read_raw_data(tensor)) is not None:
                array = _view_array(data, 0, len(data), tensor)
            else:
                return make_read_only(self._read_external(tensor))
        except (ValueError, TypeError, KeyError) as error:
            reraise_signal_exception(error)
            raise InvalidGraph(
                f"the data of tensor '{tensor.name}' does not match its dtype and shape {list(tensor.dims)}: {error}"
            ) from None
        if tensor.data_type == onnx.TensorProto.STRING:
            return make_read_only(array.astype(object))
        return make_read_only(self._storage.store_array(array))

    def read_sparse(self, sparse: onnx.SparseTensorProto) -> SparseTensor:
        try:
            return SparseTensor.from_proto(sparse, self.read_tensor)
        except InvalidArgument as error:
            raise InvalidGraph(f"sparse tensor '{sparse.values.name}' is invalid: {error}") from None

    def _read_external(self, tensor: onnx.TensorProto) -> np.ndarray:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        if (location := fields.get("location", "")) not in self._paths:
            # The functions of `os.path` discard an OSError or a ValueError.
            self._paths[location] = call_uninterrupted(lambda: self._resolve_location(tensor.name, location))
        path = self._paths[location]
        if path not in self._external_files:
            self._external_files[path] = self._storage.snapshot_file(path)
        data = self._external_files[path]
        offset, size = int(fields.get("offset", 0)), _compute_byte_size(tensor)
        length = int(fields.get("length", len(data) - offset if size is None else size))
        # The byte range of a small tensor could be within the text of a Git LFS pointer.
        header = data[:64].tobytes()
        if header.startswith(LFS_POINTER) or min(offset, length) < 0 or offset + length > len(data):
            cause = detect_other_format(header) or f"truncated at {len(data)} bytes"
            raise InvalidGraph(
                f"tensor '{tensor.name}' needs bytes {offset} to {offset + length} of '{path}', which is {cause}"
            )
        return _view_array(data, offset, length, tensor)

    def _resolve_location(self, name: str, location: str) -> Path:
        if self._model_file is None:
            raise InvalidGraph(f"tensor '{name}' is in the external file '{location}'; load the model by its path")
        path = self._model_file.parent / location
        escapes = Path(location).is_absolute() or ".." in Path(location).parts
        real_path = Path(os.path.realpath(path))  # Unlike the methods of Path, those of `os.path` accept any name.
        if escapes or not any(map(real_path.is_relative_to, _list_data_directories(self._model_file))):
            raise InvalidGraph(f"tensor '{name}' points to '{location}', outside the model's directory")
        if not os.path.isfile(path):
            raise NoSuchFile(f"the model's external data file '{path}' does not exist")
        return path


def _compute_byte_size(tensor: onnx.TensorProto) -> int | None:
    """Return the size in bytes, or None for a packed sub-byte type."""
    dtype = dtypes.from_onnx(tensor.data_type)
    is_packed = any(bits in dtype.name for bits in ("int4", "int2", "float4", "float6"))
    return None if is_packed else math.prod(tensor.dims) * dtype.itemsize


def _view_array(data: Any, offset: int, length: int, tensor: onnx.TensorProto) -> np.ndarray:
    if length != _compute_byte_size(tensor):
        raw = bytes(data[offset : offset + length])
        inline = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw)
        return numpy_helper.to_array(inline)
    dtype = dtypes.from_onnx(tensor.data_type)
    array: np.ndarray = np.ndarray(tuple(tensor.dims), dtype, data, offset)
    return array if array.flags.aligned else array.copy()


def get_detached_key(tensor: onnx.TensorProto) -> str:
    """Return the key that `WeightStore.detach_tensors` stored in `tensor`, or ""."""
    values = (entry.value for entry in tensor.external_data if isinstance(entry.value, str))
    return next((value for value in values if value.startswith(_KEY_PREFIX)), "")


def _list_data_directories(model_file: Path) -> list[Path]:
    """Return the directories in which external data is allowed, after symbolic links are resolved."""
    directories = [model_file.parent.resolve(), model_file.resolve().parent]
    if model_file.is_symlink():
        # A Hugging Face cache links each file into CACHE/REPOSITORY/blobs, and large ones from there into CACHE/blobs.
        blobs = (model_file.parent / model_file.readlink()).parent.resolve()
        if blobs.name == "blobs":
            directories += [blobs, blobs.parent.parent / "blobs"]
    return directories
