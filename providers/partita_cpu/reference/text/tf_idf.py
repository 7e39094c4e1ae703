"""TfIdfVectorizer: count the n-grams of a pool in rows of tokens."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.utils.properties import cached_property
from partita_cpu.reference.registry import prepare_once, register_kernel
from partita_cpu.reference.validation import check_at_least, get_option

_MAX_TABLE_SIZE = 1 << 20  # Integer tokens below this are looked up in an array.
_MAX_PYTHON_TOKENS = 128  # For a single row up to this length, pure Python is faster than NumPy.


class _NgramTrie:
    """A trie of the pool's n-grams, with one array per level, so that all positions are matched at once.

    An edge's key is `parent * len(vocabulary) + token`. A node's index is that of its incoming edge among the sorted
    edges of its level.
    """

    def __init__(self, items: Sequence[Any], starts: Sequence[int], columns: Sequence[int]) -> None:
        self._vocabulary = {item: token for token, item in enumerate(dict.fromkeys(items))}
        tokens = self._encode_items(items)
        self._table = None
        if isinstance(items[0], int) and 0 <= min(items) <= max(items) < _MAX_TABLE_SIZE:
            self._table = np.full(max(items) + 2, -1)  # The last entry is for all other integers.
            self._table[list(items)] = tokens
        groups = []
        for n, (start, end) in enumerate(itertools.pairwise([*starts, len(items)]), 1):
            if not 0 <= start <= end or (end - start) % n:
                raise ValueError(
                    f"ngram_counts assigns pool items {start}:{end} to {n}-grams; expected a multiple of {n}"
                )
            groups.append(tokens[start:end].reshape(-1, n))
        if sum(map(len, groups)) != len(columns) or min(columns, default=-1) < 0:
            raise ValueError(
                f"ngram_indexes has {len(columns)} values, with minimum {min(columns, default=None)}; "
                f"expected a non-negative index for each of {sum(map(len, groups))} n-grams"
            )
        self.columns, self.width = np.array(columns), max(columns) + 1
        self._groups = groups

        self._levels: list[tuple[np.ndarray, np.ndarray]] = []  # Edges, and each node's n-gram.
        remaining = np.arange(len(columns))
        nodes = np.zeros(len(columns), np.int64)
        for level, ending_ngrams in enumerate(groups):
            if not len(nodes):
                break
            next_tokens = np.concatenate([group[:, level] for group in groups[level:]])
            edges, nodes = np.unique(nodes * len(self._vocabulary) + next_tokens, return_inverse=True)
            if not level:  # Every token has a node at level 0, so that finding it needs no search.
                edges, nodes = np.arange(len(self._vocabulary)), next_tokens
            node_ngrams = np.full(len(edges), -1)
            node_ngrams[nodes[: len(ending_ngrams)]] = remaining[: len(ending_ngrams)]
            self._levels.append((edges, node_ngrams))
            nodes, remaining = nodes[len(ending_ngrams) :], remaining[len(ending_ngrams) :]

    def encode_tokens(self, x: np.ndarray) -> np.ndarray:
        """Return each element's index in the vocabulary, or -1."""
        if self._table is None:
            return self._encode_items(x.ravel().tolist()).reshape(x.shape)
        return self._table[x.clip(-1, len(self._table) - 1)]

    def _encode_items(self, items: Sequence[Any]) -> np.ndarray:
        tokens = map(self._vocabulary.get, items, itertools.repeat(-1))
        return np.fromiter(tokens, np.int64, len(items))

    @cached_property
    def _ngram_indices(self) -> dict[Any, int]:
        """The pool index of each n-gram, keyed by a tuple, or by the item itself for a unigram."""
        items = np.array(list(self._vocabulary), object)
        ngrams = (ngram for group in self._groups for ngram in items[group].tolist())
        return {
            (tuple(ngram_items) if ngram_items[1:] else ngram_items[0]): position
            for position, ngram_items in enumerate(ngrams)
        }

    def find_in_row(self, row: list[Any], stride: int, lengths: range) -> Iterator[int | None]:
        """Yield the pool index, or None, of each n-gram of `row`."""
        ngrams = row if 1 in lengths else []
        for n in range(max(lengths.start, 2), min(lengths.stop, len(self._groups) + 1)):
            ngrams = [*ngrams, *zip(*(row[offset * stride :] for offset in range(n)), strict=False)]
        return map(self._ngram_indices.get, ngrams)

    def find_in_rows(self, tokens: np.ndarray, stride: int, lengths: range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the rows and pool indices of the matching n-grams whose tokens are `stride` apart."""
        flat, width = tokens.ravel(), tokens.shape[1]
        offsets = np.flatnonzero(flat >= 0)
        rows, nodes = offsets // width, flat.take(offsets)
        for n, (edges, node_ngrams) in enumerate(self._levels[: lengths.stop - 1], 1):
            if n > 1:
                offsets = offsets + stride
                next_tokens = flat.take(offsets, mode="clip")
                edge_keys = nodes * len(self._vocabulary) + next_tokens
                nodes = np.minimum(np.searchsorted(edges, edge_keys), len(edges) - 1)
                is_match = (edges[nodes] == edge_keys) & (next_tokens >= 0) & (offsets // width == rows)
                rows, offsets, nodes = rows[is_match], offsets[is_match], nodes[is_match]
            if n in lengths:
                is_ngram = (ngrams := node_ngrams.take(nodes)) >= 0
                yield rows[is_ngram], ngrams[is_ngram]


@register_kernel("TfIdfVectorizer", since=9)
@prepare_once
def tf_idf_vectorizer(
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Callable[[np.ndarray], np.ndarray]:
    is_counted, is_weighted = get_option(
        "mode", mode, {"TF": (True, False), "IDF": (False, True), "TFIDF": (True, True)}
    )
    check_at_least("min_gram_length", min_gram_length, 1)
    check_at_least("max_gram_length", max_gram_length, min_gram_length)
    check_at_least("max_skip_count", max_skip_count, 0)
    if weights and len(weights) != len(ngram_indexes):
        raise ValueError(f"weights has {len(weights)} values; expected {len(ngram_indexes)}, one per n-gram")
    ngram_weights = np.array(weights if is_weighted and weights else [1] * len(ngram_indexes), np.float32)
    store_weights: Any = np.add.at if is_counted else np.put

    def get_ngram_lengths(stride: int) -> range:
        """Exclude unigrams if `stride` > 1, since they are counted at stride 1."""
        return range(max(min_gram_length, 2) if stride > 1 else min_gram_length, max_gram_length + 1)

    @cache
    def get_trie(dtype: np.dtype) -> _NgramTrie:
        if not (items := pool_strings if dtype == dtypes.STRING else pool_int64s):
            raise ValueError(f"X has dtype {dtypes.get_name(dtype)}, but the pool attribute for that dtype is empty")
        return _NgramTrie(items, ngram_counts, ngram_indexes)

    def add_row(trie: _NgramTrie, x: np.ndarray, strides: range, result: np.ndarray) -> None:
        row, output, values = x.ravel().tolist(), result.data, ngram_weights.data
        for stride in strides:
            for ngram in trie.find_in_row(row, stride, get_ngram_lengths(stride)):
                if ngram is not None:
                    column = ngram_indexes[ngram]
                    output[column] = output[column] + values[ngram] if is_counted else values[ngram]

    def add_rows(trie: _NgramTrie, x: np.ndarray, strides: range, result: np.ndarray) -> None:
        tokens = np.atleast_2d(trie.encode_tokens(x))
        for stride in strides:
            for rows, ngrams in trie.find_in_rows(tokens, stride, get_ngram_lengths(stride)):
                store_weights(result, rows * trie.width + trie.columns[ngrams], ngram_weights[ngrams])

    def run_kernel(x: np.ndarray) -> np.ndarray:
        if x.ndim > 2:
            raise ValueError(f"X has shape {list(x.shape)}; expected [C] or [N, C]")
        trie, (count, length) = get_trie(x.dtype), (1, 1, *x.shape)[-2:]
        result = np.zeros(count * trie.width, np.float32)
        add_ngrams = add_row if count == 1 and length <= _MAX_PYTHON_TOKENS else add_rows
        add_ngrams(trie, x, range(1, min(max_skip_count + 1, length) + 1), result)
        return result.reshape(*x.shape[:-1], trie.width)

    return run_kernel
