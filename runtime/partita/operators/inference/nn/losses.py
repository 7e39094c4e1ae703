"""Shape rule of the loss operators."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.inference.registry import register_rule


@register_rule("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", since=12)
def infer_loss(scores: ValueInfo, labels: ValueInfo, *_: ValueInfo | None, reduction: str, **__: Any) -> list[Shape]:
    return [labels.dims if reduction == "none" else (), scores.dims]
