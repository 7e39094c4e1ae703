"""Reject masked elements: ONNX has no masks, and conversion would expose the data under them."""

import sys
from typing import Any

import numpy as np

from partita.errors import InvalidArgument

_CONTAINER_TYPES = (list, tuple, np.ndarray)


def check_unmasked(value: Any, description: str) -> None:
    """Raise if `value` or an item nested in it has masked elements. `description` names it."""
    if (masked_module := sys.modules.get("numpy.ma")) is None:
        return  # NumPy imports it lazily, so no masked array exists.
    pending, visited_ids = [value], set()
    while pending:
        item = pending.pop()
        if not isinstance(item, _CONTAINER_TYPES) or id(item) in visited_ids:
            continue
        visited_ids.add(id(item))
        if isinstance(item, masked_module.MaskedArray) and np.count_nonzero(item.mask):
            raise InvalidArgument(
                f"{description} has masked elements, which ONNX cannot represent;"
                " replace them with the masked array's filled(fill_value)"
            )
        if isinstance(item, np.ndarray):
            item = np.asarray(item).ravel().tolist() if item.dtype == object else ()
        if any(issubclass(item_type, _CONTAINER_TYPES) for item_type in set(map(type, item))):
            pending += item


def to_unmasked_array(value: Any, description: str) -> np.ndarray:
    """Convert like `np.asarray`, applying `check_unmasked` to `value` and to its `__array__` result."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value
    check_unmasked(value, description)
    array = np.asanyarray(value)
    if array is not value and type(array) is not np.ndarray:
        check_unmasked(array, description)
    return np.asarray(array)
