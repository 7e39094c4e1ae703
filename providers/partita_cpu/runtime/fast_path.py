"""Run a small call with no Python code between its inputs and its results.

A fast call is a builtin function in generated code. It checks that its inputs have the recorded dtypes and shapes,
allocates the results and runs the program. Otherwise it returns None, and the caller takes the ordinary path.
"""

import ctypes
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np

from partita.ir.dtypes import INT64
from partita.provider import FastCall
from partita_cpu.runtime.abi import ARRAY_DATA, FRAME_START, TUPLE_ITEMS
from partita_cpu.runtime.memory import allocate_aligned
from partita_cpu.runtime.thread_pool import get_python_function, leak_reference

_WORKSPACE_BYTES = FRAME_START + (1 << 20)
_MAX_ARRAYS = 64
_WORD = ctypes.c_void_p
_METH_O = 8  # CPython's flag for a function of one argument.
_NEW_FROM_DESCR_INDEX = 94  # The index of PyArray_NewFromDescr in NumPy's C API table.

# Word indices in CPython objects and NumPy arrays. The rank and the flags are C ints.
OBJECT_TYPE, TUPLE_SIZE = ARRAY_DATA - 1, ARRAY_DATA
ARRAY_RANK, ARRAY_SHAPE, ARRAY_DTYPE, ARRAY_FLAGS = (ARRAY_DATA + index for index in (1, 2, 5, 6))
C_CONTIGUOUS = 1

# The header of a fast call's record. Each input follows as its dtype, rank, shape, and the count and values of the
# bytes that must be unchanged; then each output as its dtype, rank and shape.
_API_FUNCTIONS = "Py_IncRef Py_DecRef PyList_New PyList_SetItem PyEval_SaveThread PyEval_RestoreThread PyErr_Occurred"
INCREF, DECREF, NEW_LIST, SET_ITEM, SAVE_THREAD, RESTORE_THREAD, GET_ERROR, NEW_ARRAY, NONE, NDARRAY = range(10)
RUN, DESCRIPTOR, STATE, WORKSPACE, INPUT_COUNT, OUTPUT_COUNT, HEADER_WORDS = range(10, 17)
# The state starts with these flags. From TUPLE_ITEMS on it holds the call's arrays, so the driver reads it as a tuple.
BUSY, PAUSED = 0, 1


class FastPathFactory:
    """Its fast calls share one workspace. One that finds the workspace in use returns None."""

    def __init__(self, run_address: int) -> None:
        self._run_address = run_address
        self._state = np.zeros(TUPLE_ITEMS + _MAX_ARRAYS, INT64)
        self._workspace = allocate_aligned((_WORKSPACE_BYTES,), np.dtype(np.uint8))

    def set_paused(self, is_paused: bool) -> None:
        """While paused, every fast call returns None."""
        self._state[PAUSED] = is_paused

    def create_call(
        self,
        method_definition: int,
        descriptor: np.ndarray,
        inputs: Sequence[np.ndarray],
        shape_input_indices: Collection[int],
        outputs: Sequence[tuple[tuple[int, ...], np.dtype]],
        owner: object,
    ) -> FastCall:
        """Create a fast call for inputs like `inputs`. `owner` keeps alive what `descriptor` points to."""
        words = [*_get_python_addresses(), self._run_address]
        words += (array.ctypes.data for array in (descriptor, self._state, self._workspace))
        words += len(inputs), len(outputs)
        dtypes = [array.dtype for array in inputs]
        for index, (array, dtype) in enumerate(zip(inputs, dtypes, strict=True)):
            expected_bytes = array.tobytes() if index in shape_input_indices else b""
            words += id(dtype), array.ndim, *array.shape, len(expected_bytes), *expected_bytes
        for shape, dtype in outputs:
            words += id(dtype), len(shape), *shape
        # The function's `self`: the record, then references that keep its addresses valid.
        bound_object = np.array(words, INT64), self, descriptor, dtypes, outputs, owner
        create_function = get_python_function("PyCFunction_NewEx", ctypes.py_object, _WORD, ctypes.py_object, _WORD)
        return create_function(method_definition, bound_object, None)


def supports_call(workspace_bytes: int, array_count: int) -> bool:
    return workspace_bytes <= _WORKSPACE_BYTES and array_count <= _MAX_ARRAYS and _can_read_array_headers()


def create_method_definition(function_address: int) -> int:
    """Return the address of a PyMethodDef that is never freed."""
    name = np.frombuffer(b"fast_path\0", np.uint8)
    words = np.array([name.ctypes.data, function_address, _METH_O, 0], INT64)
    leak_reference((name, words))
    return words.ctypes.data


def can_read_array_data() -> bool:
    """Check the object layouts that the driver assumes."""
    arrays = (np.zeros(1),)
    actual = _read_field(arrays, TUPLE_ITEMS), _read_field(arrays[0], ARRAY_DATA)
    return actual == (id(arrays[0]), arrays[0].ctypes.data)


@cache
def _can_read_array_headers() -> bool:
    """Check the further object layouts that a fast call assumes."""
    array = np.zeros((3, 5), np.int16)
    actual = [_read_field(array, OBJECT_TYPE), _read_field(array, ARRAY_DTYPE), _read_field((0, 0, 0), TUPLE_SIZE)]
    actual += _read_field(array, ARRAY_RANK, ctypes.c_int), _read_field(array, ARRAY_FLAGS, ctypes.c_int) & 0xFFFF
    return actual == [id(np.ndarray), id(array.dtype), 3, 2, array.flags.num & 0xFFFF]


def _read_field(item: object, word_index: int, c_type: Any = ctypes.c_int64) -> int:
    return c_type.from_address(id(item) + 8 * word_index).value


@cache
def _get_python_addresses() -> list[Any]:
    """Return the words of a record that precede RUN."""
    functions = [ctypes.cast(ctypes.pythonapi[name], _WORD).value for name in _API_FUNCTIONS.split()]
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    table = get_python_function("PyCapsule_GetPointer", _WORD, ctypes.py_object, _WORD)(capsule, None)
    return [*functions, _WORD.from_address(table + 8 * _NEW_FROM_DESCR_INDEX).value, id(None), id(np.ndarray)]
