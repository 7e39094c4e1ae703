"""Shape rules of the internal operators that ai.onnx.ml operators decompose into."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.dtypes import INT64
from partita.ir.trees import Forest
from partita.ir.value_info import ValueInfo
from partita.operators.inference.registry import register_rule


@register_rule("Forest", domain="partita", dtypes=(0,))
def forest(rows: ValueInfo, *, forest: Forest) -> Shape:
    return rows.dims[0], forest.target_count


@register_rule("KeyPosition", domain="partita", dtypes=(INT64,))
def key_position(x: ValueInfo, **_: Any) -> Shape:
    return x.dims


@register_rule("CouplePairs", domain="partita", dtypes=(0,))
def couple_pairs(pair_probabilities: ValueInfo, *, classes: int) -> Shape:
    return pair_probabilities.dims[0], classes
