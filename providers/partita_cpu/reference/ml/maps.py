"""Conversions between tensors and maps."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.containers import TypedMap
from partita.operators.decompositions.ml.common import read_labels
from partita.utils.locks import defer_fork
from partita_cpu.reference.registry import prepare_once, register_kernel
from partita_cpu.reference.validation import check_at_least, get_option

_MAPS_PER_BLOCK = 256


@register_kernel("ZipMap", domain="ai.onnx.ml", dtypes=("float32",), quiet=True)
@prepare_once
def zip_map(
    *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Callable[[np.ndarray], list[dict[Any, float]]]:
    labels = read_labels(classlabels_int64s, classlabels_strings)
    order = np.argsort(labels, kind="stable")  # onnxruntime returns dicts sorted by key.
    keys, is_sorted = labels[order].tolist(), bool((order == np.arange(len(order))).all())
    default = dict.fromkeys(keys, 0.0)

    def run_kernel(x: np.ndarray) -> list[dict[Any, float]]:
        if x.ndim not in (1, 2) or x.shape[-1] != len(keys):
            raise ValueError(
                f"X has shape {list(x.shape)}; expected [{len(keys)}] or [N, {len(keys)}], one score per label"
            )
        x = x if is_sorted else x[..., order]
        if x.size == len(keys):
            return [dict(zip(keys, x.ravel().tolist()))]  # noqa: B905, as a keyword is slow.
        # Copying a template and setting one label at a time is twice as fast as building each map.
        maps = list(map(dict.copy, itertools.repeat(default, len(x))))
        for start in range(0, len(x), _MAPS_PER_BLOCK):
            block, scores = maps[start : start + _MAPS_PER_BLOCK], x[start : start + _MAPS_PER_BLOCK]
            for key, column in zip(keys, scores.T.tolist(), strict=True):
                any(map(operator.setitem, block, itertools.repeat(key), column))
        return maps

    return run_kernel


@register_kernel("DictVectorizer", domain="ai.onnx.ml", dtypes=("float32", "float64", "int64", "string"))
@prepare_once
def dict_vectorizer(
    *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Callable[[TypedMap | list[TypedMap]], np.ndarray]:
    vocabulary = read_labels(int64_vocabulary, string_vocabulary, "vocabulary")
    distinct, columns = np.unique(vocabulary, return_inverse=True)
    table = {key: column for column, key in enumerate(distinct.tolist())}

    def run_kernel(x: TypedMap | list[TypedMap]) -> np.ndarray:
        maps = [x] if isinstance(x, dict) else x
        keys = list(itertools.chain.from_iterable(maps))
        for key_type in set(map(type, keys)):
            if issubclass(key_type, str) != bool(string_vocabulary):
                expected = "str" if string_vocabulary else "int"
                raise ValueError(f"X has a key of type {key_type.__name__}; expected the vocabulary's type, {expected}")
        values = np.concatenate([row.array for row in maps] or [np.empty(0, np.float32)])
        default = "" if values.dtype == dtypes.STRING else 0
        # An extra column receives the keys that are not in the vocabulary.
        result = np.full((len(maps), len(table) + 1), default, values.dtype)
        rows = np.repeat(np.arange(len(maps)), list(map(len, maps)))
        indices = map(table.get, keys, itertools.repeat(len(table)))
        result[rows, np.fromiter(indices, np.intp, len(keys))] = values
        return result[:, columns]

    return run_kernel


@register_kernel("CastMap", domain="ai.onnx.ml", dtypes=("float32", "int64", "string"))
def cast_map(x: TypedMap, *, cast_to: str, map_form: str, max_map: int) -> np.ndarray:
    targets = {"TO_FLOAT": "float", "TO_INT64": "int64", "TO_STRING": "string"}
    dtype = dtypes.from_onnx(get_option("cast_to", cast_to, targets))
    keys = np.fromiter(x, np.int64, len(x))
    order = np.argsort(keys)
    keys, values = keys[order], x.array[order]
    if dtype == dtypes.STRING and values.dtype != dtype:
        with defer_fork():
            from numpy import char
        values = char.mod("%f", values)
    values = values.astype(dtype)
    if get_option("map_form", map_form, {"DENSE": True, "SPARSE": False}):
        return values[None]
    check_at_least("max_map", max_map, 1)
    if (keys < 0).any():
        raise ValueError(f"X has key {keys[0]}; expected non-negative keys for map_form SPARSE")
    result = np.full((1, max_map), "0.f" if dtype == dtypes.STRING else 0, dtype)
    result[0, keys[keys < max_map]] = values[keys < max_map]
    return result
