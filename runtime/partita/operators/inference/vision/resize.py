"""Shape rules of Resize and Upsample."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita.operators.inference.registry import register_rule


@register_rule("Resize", since=11, shape_inputs=[2, 3])
def resize(
    x: ValueInfo,
    roi: ValueInfo | None = None,
    scales: Any = None,
    sizes: ValueInfo | None = None,
    *,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
    **_: Any,
) -> Shape:
    targets = shape_ops.get_resize_targets(x.dims, scales, sizes, axes, keep_aspect_ratio_policy)
    return tuple(targets[axis].size if axis in targets else dim for axis, dim in enumerate(x.dims))


@register_rule("Resize", since=10, shape_inputs=[1])
@register_rule("Upsample", since=7, shape_inputs=[1])
def upsample(x: ValueInfo, scales: Any, **_: Any) -> Shape:
    return resize(x, None, scales)
