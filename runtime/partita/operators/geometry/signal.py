"""Geometry of DFT and STFT, shared by their shape rules and kernels."""

from typing import Any

from partita.ir.dims import Dim, Shape, may_equal
from partita.ir.value_info import get_scalar
from partita.operators.geometry.shape_ops import normalize_axis, try_compute_size


def _check_positive(name: str, size: Dim) -> None:
    if isinstance(size, int) and size < 1:
        raise ValueError(f"{name} must be positive, not {size}")


def _check_complex_axis(size: Dim, must_be_real: bool) -> None:
    if must_be_real and not may_equal(size, 1):
        raise ValueError(f"the last axis has size {size}; expected 1, because onesided=1 requires a real signal")
    if not may_equal(size, 1) and not may_equal(size, 2):
        raise ValueError(f"the last axis has size {size}, not 1 (real) or 2 (complex)")


def get_dft_geometry(x: Shape, dft_length: Any, axis: Any, inverse: int, onesided: int) -> tuple[int, Dim, Shape]:
    """Return (transform axis, transform length, output shape)."""
    axis = normalize_axis(-2 if axis is None else get_scalar(axis), len(x))
    if axis == len(x) - 1:
        raise ValueError(f"axis {axis} is the last axis, which holds real and imaginary parts; expected a signal axis")
    is_real_output = bool(onesided and inverse)
    is_onesided_output = bool(onesided and not inverse)
    _check_complex_axis(x[-1], must_be_real=is_onesided_output)
    length = 2 * (x[axis] - 1) if is_real_output else x[axis]
    if dft_length is not None:
        length = get_scalar(dft_length)
    _check_positive("dft_length", length)
    size = length // 2 + 1 if is_onesided_output else length
    return axis, length, (*x[:axis], size, *x[axis + 1 : -1], 1 if is_real_output else 2)


def get_stft_geometry(
    signal: Shape, frame_step: Any, window: Shape | None, frame_length: Any, onesided: int
) -> tuple[Dim, Dim, Shape]:
    """Return (frame length, frame step, output shape)."""
    if len(signal) not in (2, 3):  # Published models leave out the last axis of a real signal.
        raise ValueError(f"the signal must have rank 2 or 3, not {len(signal)}")
    if len(signal) == 3:
        _check_complex_axis(signal[2], must_be_real=bool(onesided))
    length, step = window[0] if window else signal[1], get_scalar(frame_step)
    if frame_length is not None:
        length = get_scalar(frame_length)
    if window is not None and (len(window) != 1 or not may_equal(window[0], length)):
        raise ValueError(f"window has shape {list(window)}; expected [{length}], the frame length")
    _check_positive("frame_step", step)
    _check_positive("frame_length", length)
    frames = try_compute_size(lambda: (signal[1] - length) // step + 1)
    if isinstance(frames, int) and frames < 1:
        raise ValueError(f"frame_length {length} does not fit in the signal length {signal[1]}")
    return length, step, (signal[0], frames, length // 2 + 1 if onesided else length, 2)
