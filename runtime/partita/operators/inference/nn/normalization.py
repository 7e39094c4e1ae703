"""Shape rules of the normalization operators."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita.operators.inference.math.elementwise import copy_input_shape
from partita.operators.inference.registry import register_rule

register_rule("GroupNormalization", "InstanceNormalization", "LpNormalization", "RMSNormalization")(copy_input_shape)
register_rule("LRN")(copy_input_shape)
register_rule("MeanVarianceNormalization", since=9)(copy_input_shape)


@register_rule("BatchNormalization")
def batch_normalization(x: ValueInfo, scale: ValueInfo, *_: ValueInfo, **__: Any) -> list[Shape]:
    return [x.dims, *[scale.dims] * 4]


@register_rule("LayerNormalization")
def layer_normalization(x: ValueInfo, *_: ValueInfo | None, axis: int = -1, **__: Any) -> list[Shape]:
    statistics = shape_ops.reduce_shape(x.dims, range(shape_ops.normalize_axis(axis, x.rank), x.rank), True)
    return [x.dims, statistics, statistics]
