"""The geometry of convolution and pooling, for concrete and symbolic sizes alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from partita.ir.dims import Dim, Shape, ceil_divide, may_equal


class Window(NamedTuple):
    """One spatial axis: kernel element k of output o reads input o * stride + k * dilation - pad_begin.

    For a transposed convolution, that expression maps an input index to the output that it accumulates into.
    """

    size: Dim  # The input size.
    kernel_size: int
    stride: int
    dilation: int
    pad_begin: Dim
    pad_end: Dim  # The declared padding; with ceil_mode the last window may extend past it.
    output: Dim

    @property
    def effective_kernel_size(self) -> int:
        return (self.kernel_size - 1) * self.dilation + 1


def _parse_windows(
    sizes: Shape,
    kernel_shape: Sequence[Dim],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
) -> list[Window]:
    rank = len(sizes)
    kernel_sizes = [int(size) for size in kernel_shape]
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad {auto_pad!r} is unknown; expected NOTSET, VALID, SAME_UPPER or SAME_LOWER")
    if not rank or not len(kernel_sizes) == len(strides) == len(dilations) == len(pads) / 2 == rank:
        raise ValueError(
            f"kernel_shape {kernel_sizes}, strides {strides} and dilations {dilations} must have one value,"
            f" and pads {pads} two, for each of {rank} spatial axes"
        )
    if min(*kernel_sizes, *strides, *dilations) < 1:
        raise ValueError(f"kernel_shape {kernel_sizes}, strides {strides} and dilations {dilations} must be positive")
    if min(pads) < 0:
        raise ValueError(f"pads {pads} must be nonnegative")
    columns = sizes, kernel_sizes, strides, dilations, pads[:rank], pads[rank:], [0] * rank
    return list(map(Window, *columns))


def _split_padding(padding: Dim, is_upper: bool) -> dict[str, Any]:
    pad_begin = padding // 2 if is_upper else padding - padding // 2
    return {"pad_begin": pad_begin, "pad_end": padding - pad_begin}


def get_sliding_windows(
    sizes: Shape,
    *,
    kernel_shape: Sequence[Dim],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Window]:
    """Return one window per spatial axis in `sizes`, for a pooling operator or a convolution."""
    windows = []
    for window in _parse_windows(sizes, kernel_shape, strides, dilations, pads, auto_pad):
        size, stride = window.size, window.stride
        if auto_pad.startswith("SAME"):
            output = ceil_divide(size, stride)
            padding = (output - 1) * stride + window.effective_kernel_size - size
            if window.effective_kernel_size < stride:
                padding = max(padding, 0)
            window = window._replace(**_split_padding(padding, auto_pad == "SAME_UPPER"))
        else:
            last_start = size + window.pad_begin + window.pad_end - window.effective_kernel_size
            output = (ceil_divide(last_start, stride) if ceil_mode else last_start // stride) + 1
            # A window must start in the input or in the padding before it.
            may_overshoot = ceil_mode and window.pad_end + stride > window.effective_kernel_size
            if may_overshoot and (output - 1) * stride >= size + window.pad_begin:
                output -= 1
            if isinstance(output, int) and output < (1 if size else 0):
                raise ValueError(f"a kernel that spans {window.effective_kernel_size} does not fit a size of {size}")
        windows.append(window._replace(output=output))
    return windows


def _check_kernel(x: Shape, w: Shape, kernel_shape: Sequence[int] | None) -> None:
    if len(x) != len(w) or len(x) < 3:
        raise ValueError(f"input has rank {len(x)} and weight has rank {len(w)}; expected equal ranks of at least 3")
    if kernel_shape and tuple(kernel_shape) != tuple(map(int, w[2:])):
        raise ValueError(f"kernel_shape {list(kernel_shape)} differs from weight {list(w)}")


def get_conv_windows(
    x: Shape, w: Shape, *, group: int = 1, kernel_shape: Sequence[int] | None = None, **attributes: Any
) -> list[Window]:
    _check_kernel(x, w, kernel_shape)
    if not may_equal(x[1], w[1] * group):
        hint = "; if it is channels last, transpose it" if x[-1] == w[1] * group else ""
        raise ValueError(f"the input has {x[1]} channels but the weight expects {w[1] * group}{hint}")
    if group < 1 or not may_equal(w[0] % group, 0):
        raise ValueError(f"{w[0]} filters do not divide into {group} groups")
    return get_sliding_windows(x[2:], kernel_shape=w[2:], **attributes)


def get_conv_transpose_windows(
    x: Shape,
    w: Shape,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> list[Window]:
    _check_kernel(x, w, kernel_shape)
    if group < 1 or not may_equal(x[1], w[0]) or not may_equal(w[0] % group, 0):
        raise ValueError(f"the input has {x[1]} channels; expected {w[0]}, as in the weight, in {group} equal groups")
    rank = len(x) - 2
    output_pads = output_padding or [0] * rank
    if len(output_pads) != rank or (output_shape and len(output_shape) not in (rank, rank + 2)):
        raise ValueError(f"output_padding {output_padding} and output_shape {output_shape} need {rank} spatial axes")
    windows = []
    for axis, window in enumerate(_parse_windows(x[2:], w[2:], strides, dilations, pads, auto_pad)):
        unpadded_size = (window.size - 1) * window.stride + window.effective_kernel_size + output_pads[axis]
        if output_shape or auto_pad.startswith("SAME"):
            output = output_shape[axis - rank] if output_shape else window.size * window.stride
            window = window._replace(**_split_padding(max(unpadded_size - output, 0), auto_pad == "SAME_UPPER"))
        if not output_shape:
            output = unpadded_size - window.pad_begin - window.pad_end
        if isinstance(output, int) and output < 0:
            raise ValueError(f"pads {pads} result in output size {output} on spatial axis {axis}; expected at least 0")
        windows.append(window._replace(output=output))
    return windows
