"""Shape rules of the convolutions and Col2Im."""

from typing import Any

from partita.ir.dims import Shape, multiply_dims
from partita.ir.value_info import ValueInfo, get_elements
from partita.operators.geometry import windows
from partita.operators.inference.registry import register_rule


@register_rule("Conv", "ConvInteger")
def conv(x: ValueInfo, w: ValueInfo, *_: ValueInfo | None, **attributes: Any) -> Shape:
    axes = windows.get_conv_windows(x.dims, w.dims, **attributes)
    return x.dims[0], w.dims[0], *(window.output for window in axes)


@register_rule("ConvTranspose")
def conv_transpose(x: ValueInfo, w: ValueInfo, bias: ValueInfo | None = None, **attributes: Any) -> Shape:
    axes = windows.get_conv_transpose_windows(x.dims, w.dims, **attributes)
    return x.dims[0], w.dims[1] * attributes["group"], *(window.output for window in axes)


@register_rule("Col2Im", since=18, shape_inputs=[1, 2])
def col2im(columns: ValueInfo, image_shape: ValueInfo, block_shape: ValueInfo, **_: Any) -> Shape:
    batch, rows, _blocks = columns.dims
    return batch, rows // multiply_dims(get_elements(block_shape)), *get_elements(image_shape)
