"""Shape rules of the recurrent operators."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.inference.registry import register_rule


@register_rule("RNN", "GRU", "LSTM", since=7)
@register_rule("AttnLSTM", "DynamicQuantizeLSTM", domain="com.microsoft", dtypes=(0, 0, 0))
def rnn(
    x: ValueInfo,
    w: ValueInfo,
    r: ValueInfo,
    *_: ValueInfo | None,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    **__: Any,
) -> list[Shape]:
    directions = 2 if direction == "bidirectional" else 1
    hidden = r.dims[-1] if hidden_size is None else hidden_size
    if layout:
        batch, steps, _width = x.dims
        return [(batch, steps, directions, hidden), *[(batch, directions, hidden)] * 2]
    steps, batch, _width = x.dims
    return [(steps, directions, batch, hidden), *[(directions, batch, hidden)] * 2]
