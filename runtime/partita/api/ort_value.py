"""`OrtValue`: a value together with the device that holds it."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx

from partita import provider_registry
from partita.errors import InvalidArgument, ProviderError
from partita.ir import dtypes
from partita.ir.graph import describe_value
from partita.provider import HOST, Device, Settings
from partita.sparse.tensor import SparseTensor
from partita.utils.masked_arrays import check_unmasked, to_unmasked_array
from partita.utils.signals import reraise_signal_exception

_DLPACK_DEVICES = {1: "cpu", 2: "cuda"}

_MAX_EAGER_COPY_BYTES = 1 << 14  # Up to this size, a copy is cheaper than the aliasing check.


class OrtValue:
    def __init__(self, buffer: Any, device: Device = HOST) -> None:
        self.buffer, self.device = buffer, device

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, device_type: str | Device = "cpu", device_id: int = 0
    ) -> "OrtValue":
        """Wrap an array. On the CPU the value shares its memory; on other devices it is a copy."""
        device = find_device(device_type, device_id)
        return cls(device.upload(to_unmasked_array(numpy_obj, "numpy_obj")), device)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str | Device = "cpu", device_id: int = 0
    ) -> "OrtValue":
        zeros = np.zeros(shape, _parse_element_type(element_type))
        return cls.ortvalue_from_numpy(zeros, device_type, device_id)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, onnx_element_type: int) -> "OrtValue":
        """Reinterpret the array's memory as another type of the same size, such as uint16 as bfloat16."""
        dtype = _parse_element_type(onnx_element_type)
        if dtype.itemsize != data.itemsize or dtype.hasobject or data.dtype.hasobject:
            raise InvalidArgument(f"data has dtype {data.dtype}; expected a numeric dtype of the same size as {dtype}")
        return cls(to_unmasked_array(data, "data").view(dtype))

    @classmethod
    def from_dlpack(cls, data: Any) -> "OrtValue":
        """Share the memory of another library's tensor."""
        if not hasattr(data, "__dlpack_device__"):
            raise InvalidArgument(f"data has type {type(data).__name__}; expected a tensor that implements DLPack")
        check_unmasked(data, "data")
        code, index = data.__dlpack_device__()
        if code not in _DLPACK_DEVICES:
            raise InvalidArgument(f"data has DLPack device type {int(code)}; expected one of {_DLPACK_DEVICES}")
        device = find_device(_DLPACK_DEVICES[code], index)
        return cls(np.from_dlpack(data) if device == HOST else device.adopt(data), device)

    @classmethod
    def from_address(cls, device: Device, element_type: Any, shape: Sequence[int], address: int) -> "OrtValue":
        """Wrap the memory at `address`, which the caller keeps alive."""
        dtype, sizes = _parse_element_type(element_type), tuple(map(int, shape))
        if dtype.kind in "OSUT" or min(sizes, default=0) < 0:
            raise InvalidArgument(
                f"element_type and shape are {dtype}{list(sizes)}; expected a numeric type and sizes >= 0"
            )
        if 0 in sizes:  # Libraries use the null pointer for an empty tensor.
            return cls.ortvalue_from_shape_and_type(sizes, dtype, device)
        if not hasattr(address, "__index__") or address <= 0:
            raise InvalidArgument(f"buffer_ptr is {address!r}; expected a positive integer address")
        return cls(device.view(int(address), sizes, dtype), device)

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: SparseTensor) -> "OrtValue":
        return cls(sparse_tensor)

    def is_sparse_tensor(self) -> bool:
        return isinstance(self.buffer, SparseTensor)

    def as_sparse_tensor(self) -> SparseTensor:
        if not self.is_sparse_tensor():
            raise InvalidArgument(f"the value is {describe_value(self.buffer)}; expected a sparse tensor")
        return self.buffer

    def numpy(self) -> Any:
        if self.is_sparse_tensor():
            raise InvalidArgument(f"the value is {describe_value(self.buffer)}; use as_sparse_tensor().to_dense()")
        return self.buffer if self.device == HOST else self.device.download(self.buffer)

    def update_inplace(self, np_arr: "np.ndarray | OrtValue") -> None:
        if isinstance(np_arr, OrtValue) and np_arr.device == self.device:
            check_unmasked(np_arr.buffer, "np_arr")
            self.assign_buffer(np_arr.buffer)
        else:
            self.assign_buffer(self.device.upload(to_unmasked_array(np_arr, "np_arr")))

    def assign_buffer(self, buffer: Any) -> None:
        """Overwrite the elements with those of `buffer`, which is on the same device."""
        if self.is_sparse_tensor() or isinstance(buffer, SparseTensor):
            raise InvalidArgument(f"cannot store {describe_value(buffer)} in place; both values must be dense")
        expected, actual = ((b.dtype.name, list(b.shape)) for b in (self.buffer, buffer))
        if expected != actual:
            raise InvalidArgument("cannot store {}{} in a value of {}{}".format(*actual, *expected))
        self.buffer[...] = buffer

    def is_tensor(self) -> bool:
        return hasattr(self.buffer, "shape") and not self.is_sparse_tensor()

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.buffer, list)

    def has_value(self) -> bool:
        return self.buffer is not None

    def shape(self) -> list[int]:
        return list(self.buffer.shape)

    def element_type(self) -> int:
        return dtypes.to_onnx(self.buffer.dtype)

    def data_type(self) -> str:
        if self.is_sparse_tensor():
            return self.buffer.data_type()
        return dtypes.format_type(onnx.helper.make_tensor_type_proto(self.element_type(), None))

    def device_name(self) -> str:
        return self.device.kind

    def data_ptr(self) -> int:
        is_strided = hasattr(self.buffer, "flags") and not self.buffer.flags.c_contiguous
        if is_strided or not self.is_tensor():
            raise InvalidArgument(f"the value is {describe_value(self.buffer)}; expected a dense, row-major tensor")
        return self.device.address(self.buffer)

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.buffer.shape) * self.buffer.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.buffer.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.buffer.__dlpack_device__()


def _parse_element_type(element_type: Any) -> np.dtype:
    """Return the dtype for a NumPy type or an ONNX element type number."""
    try:
        is_number = isinstance(element_type, int)
        return dtypes.from_onnx(element_type) if is_number else np.dtype(element_type)
    except (TypeError, ValueError) as error:
        reraise_signal_exception(error)
        raise InvalidArgument(
            f"element_type is {element_type!r}; expected a NumPy dtype or ONNX element type"
        ) from None


def find_device(kind: str | Device, index: int = 0, known_devices: Iterable[Device] = ()) -> Device:
    if isinstance(kind, Device):
        return kind
    for device in (HOST, *known_devices):
        if (device.kind, device.index) == (kind.lower(), index):
            return device
    return _find_installed_device(kind.lower(), index)


@cache
def _find_installed_device(kind: str, index: int) -> Device:
    for name in provider_registry.get_all_providers():
        tier = provider_registry.select_tiers([name], Settings(), allow_fallback=False, needs_hardware=False)[0]
        if tier.device.kind == kind:
            if absence := tier.absence():
                raise ProviderError(f"device '{kind}' is unavailable: {absence}")
            return tier.device_type(index)
    raise InvalidArgument(f"device_type is {kind!r}; expected 'cpu' or the device type of an installed provider")


def copy_aliased_results(results: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """Copy each result that could share memory with an input, a weight or another result."""
    copies: list[Any] = []
    claimed_ids: set[int] = set()
    for value in results:
        if type(value) is np.ndarray and value.nbytes <= _MAX_EAGER_COPY_BYTES:
            copies.append(value.copy())
        elif type(value) is list and value and type(value[0]) is dict:
            # These dicts come from a ZipMap in this run, because an input map is a `TypedMap`.
            copies.append(list(map(dict, value)) if id(value) in map(id, copies) else value)
        else:
            if not claimed_ids:
                _claim_memory(list(inputs), claimed_ids, should_copy=False)
            copies.append(_claim_memory(value, claimed_ids, should_copy=True))
    return copies


def _claim_memory(value: Any, claimed_ids: set[int], should_copy: bool) -> Any:
    """Add the base arrays of `value` to `claimed_ids`. With `should_copy`, copy those that may be shared instead."""
    if isinstance(value, list):
        return [_claim_memory(item, claimed_ids, should_copy) for item in value]
    if not isinstance(value, np.ndarray):
        return value.copy() if should_copy and isinstance(value, dict | SparseTensor) else value
    base_array, flags = value, value.flags
    while isinstance(base_array.base, np.ndarray):
        base_array = base_array.base
    # Weights are read-only. A partial view is copied so that it does not keep a larger array alive.
    is_private = flags.writeable and base_array.flags.owndata and id(base_array) not in claimed_ids
    if should_copy and not (is_private and flags.c_contiguous and base_array.nbytes == value.nbytes):
        return np.array(value, order="C")
    claimed_ids.add(id(base_array))
    return value
