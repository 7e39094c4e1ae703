"""Shape rules of the com.microsoft string operators."""

from typing import Any

from partita.ir.dims import Shape, make_unknown
from partita.ir.value_info import ValueInfo
from partita.operators.inference.registry import register_rule


@register_rule("MurmurHash3", domain="com.microsoft")
def murmur_hash(x: ValueInfo, **_: Any) -> Shape:
    return x.dims


@register_rule("Tokenizer", domain="com.microsoft", dtypes=(0,))
def tokenizer(x: ValueInfo, **_: Any) -> Shape:
    return *x.dims, make_unknown()
