"""Shape rules of AffineGrid, DeformConv and region-of-interest pooling."""

from collections.abc import Sequence
from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo, get_elements
from partita.operators.geometry import windows
from partita.operators.inference.registry import register_rule


@register_rule("AffineGrid", since=20, shape_inputs=[1])
def affine_grid(theta: ValueInfo, size: ValueInfo, **_: Any) -> Shape:
    batch, _channels, *sizes = get_elements(size)
    return batch, *sizes, len(sizes)


@register_rule("DeformConv", since=19)
def deform_conv(x: ValueInfo, w: ValueInfo, *_: ValueInfo | None, offset_group: int, **attributes: Any) -> Shape:
    axes = windows.get_conv_windows(x.dims, w.dims, **attributes)
    return x.dims[0], w.dims[0], *(window.output for window in axes)


@register_rule("RoiAlign", since=10)
def roi_align(
    x: ValueInfo, rois: ValueInfo, batch_indices: ValueInfo, *, output_height: int, output_width: int, **_: Any
) -> Shape:
    return rois.dims[0], x.dims[1], output_height, output_width


@register_rule("MaxRoiPool")
def max_roi_pool(x: ValueInfo, rois: ValueInfo, *, pooled_shape: Sequence[int], **_: Any) -> Shape:
    return rois.dims[0], x.dims[1], *pooled_shape
