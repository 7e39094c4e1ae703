"""Validate the caller's inputs against the model's declarations, and convert them to canonical types."""

import operator
from numbers import Real
from typing import Any

import numpy as np
import onnx

from partita.api.ort_value import OrtValue
from partita.errors import InvalidArgument
from partita.ir import dtypes
from partita.ir.containers import TypedMap
from partita.ir.graph import describe_value
from partita.loading.metadata import NodeArg
from partita.loading.reader import read_value_info
from partita.sparse.tensor import SparseTensor, is_scipy_sparse, to_sparse_tensor
from partita.utils.masked_arrays import to_unmasked_array
from partita.utils.properties import cached_property
from partita.utils.signals import reraise_signal_exception, suppress_errors

DLPACK_CPU = 1  # DLPack's device type for host memory.


def _is_on_device(value: Any) -> bool:
    try:
        return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != DLPACK_CPU
    except ValueError as error:  # DLPack has no type for this device, such as torch's "meta".
        reraise_signal_exception(error)
        return True


class InputValidator:
    """Validates and converts the values for one model input."""

    def __init__(self, name: str, proto: onnx.TypeProto) -> None:
        self.name, self._proto = name, proto
        self._kind = proto.WhichOneof("value")
        self._info = info = read_value_info(proto)
        # The common case needs only dtype, rank and static dimensions. Strings always need an elementwise check.
        self._dtypes = (info.dtype,) if info.is_tensor and info.dtype is not None else ()
        self._is_string = info.is_tensor and info.dtype == dtypes.STRING
        self._rank = None if info.shape is None else len(info.shape)
        static_axes = [axis for axis, dim in enumerate(info.shape or ()) if isinstance(dim, int)]
        self._get_static_dims: Any = operator.itemgetter(*static_axes) if static_axes else operator.itemgetter(slice(0))
        self._static_dims = self._get_static_dims(info.shape or ())

    @classmethod
    def from_node_arg(cls, node_arg: NodeArg) -> "InputValidator":
        return cls(node_arg.name, node_arg.proto)

    @property
    def is_optional(self) -> bool:
        return self._kind == "optional_type"

    @cached_property
    def _element_validator(self) -> "InputValidator":
        """The validator for the elements of an optional or a sequence."""
        if self.is_optional:
            return InputValidator(self.name, self._proto.optional_type.elem_type)
        # Like onnxruntime, do not enforce the declared shape of a sequence's elements.
        element = onnx.TypeProto()
        element.CopyFrom(self._proto.sequence_type.elem_type)
        if element.HasField("tensor_type"):
            element.tensor_type.ClearField("shape")
        return InputValidator(self.name, element)

    def convert_value(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype in self._dtypes:
            shape = value.shape
            if self._rank in (len(shape), None) and self._get_static_dims(shape) == self._static_dims:
                return self._to_strings(value) if self._is_string else value
        if isinstance(value, OrtValue):
            raise self._make_error(value)  # The session's slow path unwraps it.
        if self._kind == "optional_type":
            return None if value is None else self._element_validator.convert_value(value)
        if self._kind == "sequence_type":
            if not isinstance(value, list | tuple):
                raise self._make_error(value)
            return list(map(self._element_validator.convert_value, value))
        if self._kind == "sparse_tensor_type":
            return self.check_tensor(self._to_sparse(value))
        if self._kind == "map_type":
            if not isinstance(value, dict | list):  # A list of maps is a batch of rows.
                raise self._make_error(value)
            return self._to_map(value) if isinstance(value, dict) else list(map(self._to_map, value))
        return self.check_tensor(self._to_array(value))

    def check_tensor(self, tensor: Any) -> Any:
        """Check the dtype and shape of a tensor on any device, and return it."""
        shape, expected = tuple(tensor.shape), self._info.dtype
        if expected is not None and tensor.dtype != expected:
            raise self._make_error(tensor, f"; convert it to {dtypes.get_name(expected)}")
        if self._rank is not None and (len(shape) != self._rank or self._get_static_dims(shape) != self._static_dims):
            raise self._make_error(tensor)
        return tensor

    def _to_map(self, value: Any) -> TypedMap:
        if not isinstance(value, dict):
            raise self._make_error(value)
        typed_map = TypedMap(value)
        typed_map.array = self._map_values_validator.convert_value(list(value.values()))
        return typed_map

    @cached_property
    def _map_values_validator(self) -> "InputValidator":
        """The validator for all values of a map, as one tensor."""
        element = self._proto.map_type.value_type.tensor_type.elem_type
        return InputValidator(self.name, onnx.helper.make_tensor_type_proto(element, None))

    def _to_sparse(self, value: Any) -> SparseTensor:
        try:
            sparse = to_sparse_tensor(value)
        except InvalidArgument as error:
            raise InvalidArgument(f"input '{self.name}': {error}") from None
        if sparse is None:
            raise self._make_error(value, "; pass a SparseTensor or a SciPy sparse array")
        return sparse

    def _to_array(self, value: Any) -> np.ndarray:
        if isinstance(value, SparseTensor) or is_scipy_sparse(value):
            raise self._make_error(value, "; convert it to a dense array, or declare the input as a sparse tensor")
        expected = self._info.dtype
        is_on_device = _is_on_device(value)
        if value is None or isinstance(value, dict) or is_on_device:
            raise self._make_error(value, " on a device that the session does not use" * is_on_device)
        try:
            array = to_unmasked_array(value, f"input '{self.name}'")
        except InvalidArgument:
            raise
        except (ValueError, TypeError, RuntimeError) as error:
            reraise_signal_exception(error)
            raise self._make_error(value, f": {error}") from None
        if expected == dtypes.STRING and (array.dtype.kind in "OSUT" or not array.size):
            return self._to_strings(array)
        if array.dtype == object and expected is not None:
            for item in array.flat:
                if not isinstance(item, Real | np.bool_):
                    raise InvalidArgument(f"input '{self.name}' expects numbers but contains {item!r:.80}")
        is_typed = hasattr(value, "dtype") and array.dtype != object
        if is_typed or expected is None or array.dtype.kind not in "biufO":
            return array.astype(array.dtype.newbyteorder("="), copy=False)
        return array if expected == dtypes.STRING else self._cast_numbers(value, array, expected)

    def _cast_numbers(self, value: Any, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Cast Python numbers, which have no dtype, to `dtype`. Raise if an integer dtype cannot represent them."""
        is_integral = dtype.kind in "biu"
        if is_integral and array.dtype.kind == "f":  # The conversion to float may have rounded integers.
            array = np.asarray(value.astype(object) if hasattr(value, "astype") else value, object)
        with suppress_errors(OverflowError, ValueError), np.errstate(all="ignore"):
            converted = array.astype(dtype)
            if not is_integral or np.array_equal(converted, array):
                return converted
        raise self._make_error(value, ", with values that are not representable in that dtype")

    def _to_strings(self, array: np.ndarray) -> np.ndarray:
        items = array.ravel().tolist()
        try:
            "".join(items)  # The fastest check that all items are strings.
            return array.astype(object, copy=False)
        except TypeError as error:
            reraise_signal_exception(error)
        try:
            items = [item.decode() if isinstance(item, bytes) else item for item in items]
        except UnicodeDecodeError as error:
            reraise_signal_exception(error)
            raise self._make_error(array, f", which is not UTF-8: {error}") from None
        for item in items:
            if not isinstance(item, str):
                raise InvalidArgument(f"input '{self.name}' expects strings but contains {item!r}")
        return np.array(items, object).reshape(array.shape)

    def _make_error(self, value: Any, suffix: str = "") -> InvalidArgument:
        has_shape = self._info.is_tensor or self._info.is_sparse
        expected = str(self._info) if has_shape else dtypes.format_type(self._proto)
        actual = describe_value(value)
        return InvalidArgument(f"input '{self.name}' expects {expected} but got {actual}{suffix}")
