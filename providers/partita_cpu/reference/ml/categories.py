"""Lookup of categories in a list of keys."""

import itertools
from collections.abc import Callable

import numpy as np

from partita.ir import dtypes
from partita_cpu.reference.registry import prepare_once, register_kernel

Search = Callable[[np.ndarray], np.ndarray]


def _create_hash_search(keys: np.ndarray) -> Search:
    table = {key: position for position, key in reversed(list(enumerate(keys.tolist())))}
    missing_index = len(keys)

    def find_indices(x: np.ndarray) -> np.ndarray:
        if x.size == 1:
            return np.array(table.get(x.item(), missing_index), np.int64, ndmin=x.ndim)
        indices = map(table.get, x.ravel().tolist(), itertools.repeat(missing_index))
        if missing_index < 256:  # Building `bytes` from an iterator is faster than np.fromiter.
            return np.frombuffer(bytes(indices), np.uint8).astype(np.int64).reshape(x.shape)
        return np.fromiter(indices, np.int64, x.size).reshape(x.shape)

    return find_indices


def _create_binary_search(keys: np.ndarray) -> Search:
    distinct, positions = np.unique(keys, return_index=True)

    def find_indices(x: np.ndarray) -> np.ndarray:
        indices = np.searchsorted(distinct, x).clip(max=len(distinct) - 1)
        nearest = distinct[indices]
        is_found = (nearest == x) | (np.isnan(nearest) & np.isnan(x))
        return np.where(is_found, positions[indices], len(keys)).astype(np.int64, copy=False)

    return find_indices


@register_kernel("KeyPosition", domain="partita", dtypes=("float32", "float64", "int64", "string"), quiet=True)
@prepare_once
def key_position(*, keys: np.ndarray, strict: bool) -> Search:
    """Find the index of each element's first occurrence in `keys`. NaN matches NaN.

    A missing element maps to `len(keys)`, or raises ValueError if `strict`.
    """
    has_string_keys = keys.dtype == dtypes.STRING
    find_indices = _create_hash_search(keys) if has_string_keys or not len(keys) else _create_binary_search(keys)

    def run_kernel(x: np.ndarray) -> np.ndarray:
        if has_string_keys != (x.dtype.kind == "O"):
            raise ValueError(f"the keys are {dtypes.get_name(keys.dtype)} but the input is {dtypes.get_name(x.dtype)}")
        positions = find_indices(x)
        if strict and (unknown_values := x[positions == len(keys)].tolist()):
            raise ValueError(f"{unknown_values[0]!r} is not among the categories")
        return positions

    return run_kernel
