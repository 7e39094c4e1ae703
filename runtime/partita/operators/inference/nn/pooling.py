"""Shape rules of the pooling operators."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops, windows
from partita.operators.inference.registry import register_rule


@register_rule("MaxPool", "AveragePool", "LpPool")
def pool(
    x: ValueInfo, *, count_include_pad: int = 0, storage_order: int = 0, p: int = 2, **attributes: Any
) -> list[Shape]:
    axes = windows.get_sliding_windows(x.dims[2:], **attributes)
    return [(*x.dims[:2], *(window.output for window in axes))] * 2


@register_rule("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")
def global_pool(x: ValueInfo, **_: Any) -> Shape:
    return shape_ops.reduce_shape(x.dims, range(2, x.rank), keepdims=True)


@register_rule("MaxpoolWithMask", domain="com.microsoft", dtypes=(0,))
def max_pool_with_mask(x: ValueInfo, mask: ValueInfo, *, storage_order: int = 0, **attributes: Any) -> Shape:
    axes = windows.get_sliding_windows(x.dims[2:], **attributes)
    return *x.dims[:2], *(window.output for window in axes)
