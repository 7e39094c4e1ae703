"""Conv and ConvTranspose. Padding is always explicit, so MIL's padding rules do not apply."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.ir.graph import Node
from partita.operators.geometry.windows import Window, get_conv_transpose_windows, get_conv_windows
from partita_coreml.builders.interface import builder
from partita_coreml.mil import Mil, Var


def is_dilated(node: Node) -> bool:
    return max(node.attributes.get("dilations") or [1]) > 1


def get_window_arguments(windows: Sequence[Window], padding: Sequence[tuple[int, int]]) -> dict[str, Any]:
    widths = [width for pair in padding for width in pair]
    return {"strides": [window.stride for window in windows], "pad_type": "custom", "pad": widths}


def _check_conv(node: Node) -> str | None:
    weight = node.reads[1]
    if weight.constant is None and (is_dilated(node) or len(weight.shape or ()) not in (3, 4)):
        return "Core ML supports non-constant weights only in 1-D and 2-D, without dilation"
    return None


@builder("Conv", check=_check_conv, limits="constant weights if dilated or 3-D")
def conv(mil: Mil, x: Var, weight: Var, bias: Var | None = None, **attributes: Any) -> Var:
    windows = get_conv_windows(x.shape, weight.shape, **attributes)
    is_fused = bias is not None and bias.val is not None and weight.val is not None
    result = mil.conv(
        x,
        weight=weight,
        bias=bias if is_fused else None,
        dilations=[window.dilation for window in windows],
        groups=attributes["group"],
        **get_window_arguments(windows, [(int(window.pad_begin), int(window.pad_end)) for window in windows]),
    )
    return result if bias is None or is_fused else mil.add(result, mil.reshape_per_channel(bias, x.rank))


@builder("ConvTranspose", constants=(1,), limits="constant weights")
def conv_transpose(mil: Mil, x: Var, weight: np.ndarray, bias: Var | None = None, **attributes: Any) -> Var:
    windows = get_conv_transpose_windows(x.shape, weight.shape, **attributes)
    unpadded = mil.conv_transpose(
        x,
        weight=weight,
        pad_type="valid",
        strides=[window.stride for window in windows],
        dilations=[window.dilation for window in windows],
        groups=attributes["group"],
    )
    ends = zip(windows, unpadded.shape[2:], strict=True)
    result = mil.pad(unpadded, [(-w.pad_begin, w.output + w.pad_begin - size) for w, size in ends])
    return result if bias is None else mil.add(result, mil.reshape_per_channel(bias, x.rank))
