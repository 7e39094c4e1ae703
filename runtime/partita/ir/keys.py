"""Hashable keys that are equal only for interchangeable arrays, values and operations.

Large objects are keyed by `id`, so the owner of a key must keep the source object alive.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo

_MAX_ELEMENTS, _MAX_ITEMS = 16, 64  # Size limits for keying an array and a tuple by value.


def make_array_key(array: np.ndarray) -> Hashable:
    is_numeric = isinstance(array, np.ndarray) and array.dtype != dtypes.STRING
    if not is_numeric or array.size > _MAX_ELEMENTS:
        return id(array)
    return array.dtype, array.shape, array.tobytes()


def make_info_key(info: ValueInfo) -> Hashable:
    """Return a key for a dense tensor."""
    if info.known_value is None:
        return info.dtype, info.shape
    if info.constant is None:
        return info.dtype, info.shape, tuple(info.known_value.flat)
    return make_array_key(info.known_value)


def make_operation_key(node: Node) -> Hashable:
    """Return a key for the operator, output count and attributes of `node`, ignoring its inputs."""
    attributes = sorted([(name, _make_attribute_key(item)) for name, item in node.attributes.items()])
    return node.domain, node.op_type, node.opset, len(node.outputs), tuple(attributes)


def _make_attribute_key(item: Any) -> Hashable:
    if isinstance(item, np.ndarray):
        return make_array_key(item)
    # `repr` distinguishes 0.0 from -0.0, which compare equal.
    return repr(item) if not isinstance(item, tuple) or len(item) < _MAX_ITEMS else id(item)
