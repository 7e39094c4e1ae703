"""Operators on strings. A string tensor is an object array of `str`."""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.utils.locks import defer_fork
from partita_cpu.reference.registry import prepare_once, register_kernel
from partita_cpu.reference.validation import get_option


def _list_strings(x: np.ndarray) -> list[str]:
    if x.dtype != dtypes.STRING:
        raise ValueError(f"X has dtype {x.dtype}; expected strings")
    return x.ravel().tolist()


def _deduplicate_strings(x: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the distinct strings and each element's index in them. Tokens and categories usually repeat."""
    strings = _list_strings(x)
    string_indices = dict(zip(dict.fromkeys(strings), itertools.count()))
    indices = np.fromiter(map(string_indices.__getitem__, strings), np.intp, len(strings))
    return list(string_indices), indices.reshape(x.shape)


def pad_rows(rows: Sequence[Sequence[str]], counts: np.ndarray, padding: str) -> np.ndarray:
    """Pad `rows`, whose lengths are `counts`, to a matrix with the width of the longest."""
    is_filled = np.arange(counts.max(initial=0)) < counts[:, None]
    matrix = np.empty(is_filled.shape, object)
    matrix.fill(padding)
    matrix[is_filled] = np.fromiter(itertools.chain.from_iterable(rows), object, counts.sum())
    return matrix


@register_kernel("StringConcat", since=20)
def string_concat(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.asarray(np.add(x, y), object)


@register_kernel("StringSplit", since=20)
def string_split(x: np.ndarray, *, delimiter: str = "", maxsplit: int = -1) -> tuple[np.ndarray, np.ndarray]:
    """Split each string. As in onnxruntime, an empty string yields no substrings."""
    strings, indices = _deduplicate_strings(x)
    if delimiter:
        rows = [text.split(delimiter, maxsplit) if text else [] for text in strings]
    else:
        rows = [text.rstrip().split(None, maxsplit) for text in strings]
    counts = np.fromiter(map(len, rows), np.int64, len(rows))
    return pad_rows(rows, counts, "")[indices], np.asarray(counts[indices])


def _map_per_character(convert_case: Callable[[str], str]) -> Callable[[str], str]:
    """Emulate C's case mapping, which onnxruntime uses: a character such as ß never expands to two."""

    def convert_text(text: str) -> str:
        if text.isascii():
            return convert_case(text)
        return "".join(converted if len(converted := convert_case(character)) == 1 else character for character in text)

    return convert_text


_to_lower = _map_per_character(str.lower)
_CASE_MAPPINGS = {"NONE": str, "LOWER": _to_lower, "UPPER": _map_per_character(str.upper)}


@register_kernel("StringNormalizer", since=10, limits="case follows Unicode, whatever the locale")
@prepare_once
def string_normalizer(
    *,
    case_change_action: str,
    is_case_sensitive: int,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Callable[[np.ndarray], np.ndarray]:
    convert_case = get_option("case_change_action", case_change_action, _CASE_MAPPINGS)
    key = _CASE_MAPPINGS["NONE" if is_case_sensitive else "LOWER"]
    stopword_set = set(map(key, stopwords))

    def run_kernel(x: np.ndarray) -> np.ndarray:
        if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
            raise ValueError(f"X has shape {list(x.shape)}; expected [C] or [1, C]")
        strings = _list_strings(x)
        if stopword_set:
            strings = [text for text in strings if key(text) not in stopword_set]
        return np.array(list(map(convert_case, strings)) or [""], object, ndmin=x.ndim)

    return run_kernel


@lru_cache(maxsize=256)
def _compile_regex(pattern: str) -> Any:
    with defer_fork():
        import re2

    options = re2.Options()
    options.log_errors = False
    patterns = re2.Set.FullMatchSet(options)  # A set is faster, because it does not compute match positions.
    try:
        patterns.Add(pattern)
        patterns.Compile()
        return patterns
    except re2.error as error:
        raise ValueError(f"pattern {pattern!r} is not valid in RE2: {error}") from None


@register_kernel("RegexFullMatch", since=20)
def regex_full_match(x: np.ndarray, *, pattern: str) -> np.ndarray:
    strings, indices = _deduplicate_strings(x)
    matches = map(_compile_regex(pattern).Match, strings)
    return np.asarray(np.fromiter(map(bool, matches), bool, len(strings))[indices])
