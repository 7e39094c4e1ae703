"""The types of run-time values other than arrays, lists and None."""

from typing import Any

import numpy as np


class SparseValue:
    """The part of `SparseTensor` that the IR depends on."""

    dtype: np.dtype
    shape: tuple[int, ...]


class TypedMap(dict[Any, Any]):
    """The run-time value of a map input."""

    array: np.ndarray  # Its values, in order, with the dtype that the model declares.
