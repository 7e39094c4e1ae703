"""Determine the ONNX types of an eager call's arguments, and the device that holds them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from partita import provider_registry
from partita.api.input_validation import DLPACK_CPU
from partita.api.ort_value import OrtValue
from partita.errors import InvalidArgument
from partita.ir import dtypes
from partita.ir.graph import describe_value
from partita.provider import HOST, Device, Settings
from partita.sparse.tensor import SparseTensor, is_scipy_sparse
from partita.utils.masked_arrays import check_unmasked
from partita.utils.signals import reraise_signal_exception


def infer_input_types(inputs: Sequence[Any], schema: Any) -> list[onnx.TypeProto | None]:
    """Return types with dynamic dimensions. A Python number gets the dtype bound to its type variable in `schema`."""
    type_names = [item.type_str for item in schema.inputs] if schema else []
    variables = [type_names[min(i, len(type_names) - 1)] if type_names else "" for i in range(len(inputs))]
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints} if schema else {}
    bound_dtypes = {v: x.dtype for v, x in zip(variables, inputs, strict=True) if v and _has_dtype(x)}
    types = []
    for index, (value, variable) in enumerate(zip(inputs, variables, strict=True)):
        check_unmasked(value, f"input {index}")
        try:
            types.append(_infer_type(value, bound_dtypes.get(variable), allowed.get(variable, [variable])))
        except (KeyError, TypeError, ValueError) as error:
            reraise_signal_exception(error)
            message = f"input {index} is {describe_value(value)}, which has no ONNX type"
            raise InvalidArgument(message) from error
    return types


def _has_dtype(value: Any) -> bool:
    return isinstance(getattr(value, "dtype", None), np.dtype)


def _infer_type(value: Any, bound_dtype: np.dtype | None, allowed: Sequence[str]) -> onnx.TypeProto | None:
    if value is None:
        return None
    if isinstance(value, SparseTensor) or is_scipy_sparse(value):
        return helper.make_sparse_tensor_type_proto(_get_element_type(value.dtype), [None] * value.ndim)
    if isinstance(value, dict):
        key_dtype, item_dtype = map(_get_default_dtype, next(iter(value.items()), (0, 0.0)))
        return helper.make_map_type_proto(_get_element_type(key_dtype), _make_tensor_type(item_dtype, 0))
    accepts_sequences = any(text.startswith("seq") or not text for text in allowed)
    if isinstance(value, list) and accepts_sequences and all(isinstance(x, np.ndarray) for x in value):
        dtype = value[0].dtype if value else dtypes.FLOAT32
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(_get_element_type(dtype), None))
    if _has_dtype(value):
        return _make_tensor_type(value.dtype, len(value.shape))
    array = np.asarray(value)
    if hasattr(value, "dtype"):  # Another library's array.
        return _make_tensor_type(array.dtype, array.ndim)
    if bound_dtype is None and len(allowed) == 1 and allowed[0].startswith("tensor("):
        bound_dtype = dtypes.from_onnx(allowed[0].removeprefix("tensor(")[:-1])
    return _make_tensor_type(_get_default_dtype(array) if bound_dtype is None else bound_dtype, array.ndim)


def _get_default_dtype(value: Any) -> np.dtype:
    """Return the dtype of a Python value. Floats become float32, as in ONNX attributes."""
    dtype = np.asarray(value).dtype
    return dtypes.FLOAT32 if dtype == dtypes.FLOAT64 else dtype


def _get_element_type(dtype: np.dtype) -> int:
    return dtypes.to_onnx(dtypes.STRING if dtype.kind in "SUT" else dtype.newbyteorder("="))


def _make_tensor_type(dtype: np.dtype, rank: int) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(_get_element_type(dtype), [None] * rank)


class DeviceResolver:
    """Finds the device that holds an argument, and its provider."""

    def __init__(self, specs: Sequence[provider_registry.ProviderSpec] | None) -> None:
        self._provider_specs = provider_registry.normalize_specs(specs)
        self._devices: dict[int, dict[Device, provider_registry.ProviderSpec]] = {}

    def wrap_input(self, value: Any) -> OrtValue:
        if isinstance(value, OrtValue):
            return value
        is_plain = type(value) is np.ndarray or isinstance(value, np.generic | SparseTensor)
        if is_plain or is_scipy_sparse(value) or not hasattr(value, "shape"):
            return OrtValue(value)
        # A subclass of `ndarray` always reports host memory through DLPack, so call `adopt` on every device.
        has_dlpack = hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray)
        kind, index = value.__dlpack_device__() if has_dlpack else (None, 0)
        for device in () if kind == DLPACK_CPU else self._find_devices(index):
            if (buffer := device.adopt(value)) is not None:
                return OrtValue(buffer, device)
        return OrtValue(value)

    def get_provider(self, device: Device) -> provider_registry.ProviderSpec:
        if spec := self._find_devices(device.index).get(device):
            return spec
        raise InvalidArgument(f"no available provider has the device {device.kind}:{device.index}")

    def _find_devices(self, index: int) -> dict[Device, provider_registry.ProviderSpec]:
        if index not in self._devices:
            devices: dict[Device, provider_registry.ProviderSpec] = {}
            for spec in self._provider_specs or provider_registry.get_available_providers():
                provider, options = provider_registry.parse_spec(spec)
                for tier in provider_registry.create_tiers(provider, options, Settings()):
                    if tier.device == HOST:
                        continue
                    if "device_id" in tier.options:
                        devices.setdefault(tier.device_type(index), (provider, {**options, "device_id": index}))
                    else:
                        devices.setdefault(tier.device, spec)
            self._devices[index] = devices
        return self._devices[index]
