"""The internal operators that ai.onnx.ml operators decompose into."""

from functools import partial

import numpy as np

from partita.ir.dtypes import INT32, INT64
from partita.ir.graph import Node
from partita.ir.trees import Forest
from partita.ir.value_info import ValueInfo
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import IndirectIndex, Scalar, apply_function, make_cast, make_literal, make_select
from partita_compiler.ir.templates import PairwiseCoupling
from partita_compiler.ir.tensors import Tensor, TreeEnsemble, get_indices, make_axes
from partita_compiler.lowering.common import map_elements
from partita_compiler.lowering.registry import lowering

_MAX_DENSE_KEY_RANGE = 1 << 16  # Integer keys within this range are indexed in a dense table.
_MAX_CLASSES = 256  # A row's pairwise matrix must fit in per-thread scratch memory.


@lowering(
    "Forest",
    domain="partita",
    primitive=TreeEnsemble,
    predicate=lambda node: node.attributes["forest"].feature_count > 0,
    limits="some tree has a branch",
)
def forest(out: ValueInfo, rows: Tensor, *, forest: Forest) -> Tensor:
    if rows.shape[1] < forest.feature_count:
        raise ValueError(f"the input has {rows.shape[1]} features; expected at least {forest.feature_count}")
    row, feature, target = make_axes((*rows.shape, forest.target_count))
    ensemble = TreeEnsemble((row, target), feature, rows[get_indices((row, feature))], forest)
    return Tensor(forest.dtype, out.dims, ensemble, order=(0, 1))


@lowering(
    "CouplePairs",
    domain="partita",
    primitive=PairwiseCoupling,
    predicate=lambda node: node.attributes["classes"] <= _MAX_CLASSES,
    limits=f"up to {_MAX_CLASSES} classes",
)
def couple_pairs(out: ValueInfo, pair_probabilities: Tensor, *, classes: int) -> Tensor:
    if pair_probabilities.shape[1] != classes * (classes - 1) // 2:
        raise ValueError(
            f"the input has {pair_probabilities.shape[1]} columns; expected one per pair of {classes} classes"
        )
    row, pair, label = make_axes((*pair_probabilities.shape, classes))
    coupling = PairwiseCoupling((row, label), pair, pair_probabilities[get_indices((row, pair))])
    return Tensor(pair_probabilities.dtype, out.dims, coupling, order=(0, 1))


def _has_matching_key_dtype(node: Node) -> bool:
    keys = node.attributes["keys"]
    return len(keys) > 0 and keys.dtype == node.reads[0].dtype


def _load_table_entry(table: np.ndarray, index: Scalar) -> Scalar:
    return tensors.make_weight(table)[[IndirectIndex(make_cast(index, INT64), len(table)).dim]]


def _search_dense_table(x: Tensor, keys: np.ndarray, positions: np.ndarray, missing_position: int) -> Tensor:
    low, high = keys[[0, -1]].tolist()
    table = np.full(high - low + 2, missing_position, INT32)
    table[keys.astype(INT64) - low] = positions

    def find_position(value: Scalar) -> Scalar:
        is_inside = apply_function("and", value >= low, value <= high)
        return _load_table_entry(table, make_select(is_inside, make_cast(value, INT64) - low, len(table) - 1))

    return map_elements(find_position, x)


def _search_sorted_keys(x: Tensor, keys: np.ndarray, positions: np.ndarray, missing_position: int) -> Tensor:
    nan_position = positions[-1] if np.isnan(keys[-1]) else missing_position  # NaN sorts last.

    def bisect_step(step: int, start: Scalar, value: Scalar) -> Scalar:
        middle = apply_function("min", start + step, len(keys) - 1)
        return make_select(_load_table_entry(keys, middle) <= value, middle, start)

    def find_position(index: Scalar, value: Scalar) -> Scalar:
        default = make_select(apply_function("eq", value, value), make_literal(missing_position, INT32), nan_position)
        is_match = apply_function("eq", _load_table_entry(keys, index), value)
        return make_select(is_match, _load_table_entry(positions, index), default)

    indices = tensors.compute_tensor(x.shape, lambda _: make_literal(0, INT32))
    for level in reversed(range((len(keys) - 1).bit_length())):
        indices = map_elements(partial(bisect_step, 1 << level), indices, x)
    return map_elements(find_position, indices, x)


@lowering("KeyPosition", domain="partita", predicate=_has_matching_key_dtype, limits="keys of the input's dtype")
def key_position(out: ValueInfo, x: Tensor, *, keys: np.ndarray, strict: bool) -> Tensor:
    unique_keys, positions = np.unique(keys, return_index=True)
    is_dense = keys.dtype.kind == "i" and int(unique_keys[-1]) - int(unique_keys[0]) < _MAX_DENSE_KEY_RANGE
    search = _search_dense_table if is_dense else _search_sorted_keys
    found_positions = tensors.cast_tensor(search(x, unique_keys, positions.astype(INT32), len(keys)), INT64)
    if not strict:
        return found_positions
    # An unknown key's position is out of range, so the kernel check fails and the reference raises the error.
    return tensors.compute_tensor(out.dims, lambda i: scalars.Index(IndirectIndex(found_positions[i], len(keys)).dim))
