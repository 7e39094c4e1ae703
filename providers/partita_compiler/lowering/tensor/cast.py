"""Cast and CastLike."""

from typing import Any

from partita.ir.value_info import ValueInfo
from partita_compiler.ir.tensors import Tensor
from partita_compiler.lowering.registry import lowering


@lowering("Cast", since=6, handles_half_precision=True)
@lowering("CastLike", handles_half_precision=True)
def cast_(out: ValueInfo, x: Tensor, like: Tensor | None = None, **_: Any) -> Tensor:
    return x  # The tracer casts every result to the dtype of the node's output.
