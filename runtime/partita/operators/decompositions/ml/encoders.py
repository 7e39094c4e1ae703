"""Category encoders, as a lookup of each key's index followed by a Gather."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Undecided
from partita.ir.graph import Value
from partita.operators.decompositions.builder import Builder
from partita.operators.decompositions.ml.common import add_internal_op, read_labels, register_ml


def _find_keys(g: Builder, x: Value, keys: np.ndarray, strict: bool = False) -> Value:
    return add_internal_op(g, "KeyPosition", x, keys=keys, strict=strict)


def _map_keys(g: Builder, x: Value, keys: np.ndarray, values: np.ndarray, default: Any) -> Value:
    if len(keys) != len(values):
        raise ValueError(f"there are {len(keys)} keys but {len(values)} values")
    return g.Gather(np.append(values, np.array(default, values.dtype)), _find_keys(g, x, keys))


@register_ml("CategoryMapper")
def category_mapper(
    g: Builder,
    x: Value,
    *,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_string: str,
    default_int64: int,
) -> Value:
    if x.dtype is None:
        raise Undecided  # The dtype determines the direction of the mapping.
    # Reversed, because the last duplicate key takes precedence.
    strings, integers = np.array(cats_strings[::-1], object), np.array(cats_int64s[::-1], np.int64)
    if x.dtype == dtypes.STRING:
        return _map_keys(g, x, strings, integers, default_int64)
    return _map_keys(g, x, integers, strings, default_string)


@register_ml("LabelEncoder")
def label_encoder_v1(g: Builder, x: Value, *, classes_strings: Sequence[str], **defaults: Any) -> Value:
    positions = range(len(classes_strings))
    return category_mapper(g, x, cats_strings=classes_strings, cats_int64s=positions, **defaults)


def _read_column(name: str, tensor: np.ndarray | None, *lists: Sequence[Any] | None) -> np.ndarray:
    """Return the one attribute that is set among `tensor` and the float, integer and string `lists`."""
    types: list[np.dtype] = [dtypes.FLOAT32, dtypes.INT64, dtypes.STRING]
    kinds = zip(lists, types, strict=True)
    columns = [np.array(items, dtype) for items, dtype in kinds if items is not None]
    columns += [] if tensor is None else [tensor.ravel()]
    if len(columns) != 1:
        raise ValueError(f"the {name} must be given once, not {len(columns)} times")
    return columns[0]


@register_ml("LabelEncoder", since=2)
def label_encoder(
    g: Builder,
    x: Value,
    *,
    default_float: float,
    default_int64: int,
    default_string: str,
    default_tensor: np.ndarray | None = None,
    keys_tensor: np.ndarray | None = None,
    keys_floats: Sequence[float] | None = None,
    keys_int64s: Sequence[int] | None = None,
    keys_strings: Sequence[str] | None = None,
    values_tensor: np.ndarray | None = None,
    values_floats: Sequence[float] | None = None,
    values_int64s: Sequence[int] | None = None,
    values_strings: Sequence[str] | None = None,
) -> Value:
    keys = _read_column("keys", keys_tensor, keys_floats, keys_int64s, keys_strings)
    values = _read_column("values", values_tensor, values_floats, values_int64s, values_strings)
    if default_tensor is None:
        default = {"f": default_float, "O": default_string}.get(values.dtype.kind, default_int64)
    elif default_tensor.size == 1:
        default = default_tensor.item()
    else:
        raise ValueError(f"default_tensor must hold one value, not {default_tensor.size}")
    return _map_keys(g, x, keys, values, default)


@register_ml("OneHotEncoder")
def one_hot_encoder(
    g: Builder, x: Value, *, zeros: int, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = ()
) -> Value:
    categories = read_labels(cats_int64s, cats_strings, "categories")
    x = g.cast_to(x, dtypes.INT64) if cats_int64s else x
    # Reversed, because the last duplicate category takes precedence.
    positions = g.Unsqueeze(_find_keys(g, x, categories[::-1], strict=not zeros), [-1])
    return g.cast_to(g.Equal(positions, np.arange(len(categories))[::-1].copy()), dtypes.FLOAT32)
