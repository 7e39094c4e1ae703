"""Fourier transforms, window functions and the mel filter bank."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from partita.ir import dtypes
from partita.operators.geometry.signal import get_dft_geometry, get_stft_geometry
from partita.utils.locks import defer_fork
from partita_cpu.reference.precision import cast_array, compute_in_float32
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_at_least, to_scalar


def _view_as_complex(x: np.ndarray) -> np.ndarray:
    """View `x` as real numbers if its last axis has size 1, or as complex numbers if it has size 2."""
    if x.shape[-1] == 1:
        return x[..., 0]
    return np.ascontiguousarray(x).view(np.promote_types(x.dtype, np.complex64))[..., 0]


def _view_as_real(z: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(z)[..., None].view(z.dtype.char.lower())


@cache
def _get_fft_function(is_inverse: bool, is_onesided: bool) -> Any:
    with defer_fork():
        from scipy import fft

    return [[fft.fft, fft.rfft], [fft.ifft, fft.irfft]][is_inverse][is_onesided]


@register_kernel("DFT", since=17)
@compute_in_float32
def dft(
    x: np.ndarray,
    dft_length: np.ndarray | None = None,
    axis: Any = None,
    *,
    inverse: int,
    onesided: int,
) -> np.ndarray:
    axis, length, _ = get_dft_geometry(x.shape, dft_length, axis, inverse, onesided)
    return _view_as_real(_get_fft_function(bool(inverse), bool(onesided))(_view_as_complex(x), length, axis))


@register_kernel("STFT", since=17)
@compute_in_float32
def stft(
    signal: np.ndarray,
    frame_step: np.ndarray,
    window: np.ndarray | None = None,
    frame_length: np.ndarray | None = None,
    *,
    onesided: int,
) -> np.ndarray:
    window_shape = None if window is None else window.shape
    length, step, _ = get_stft_geometry(signal.shape, frame_step, window_shape, frame_length, onesided)
    # In float32 the low-magnitude bins of a constant signal cancel to exactly zero. A vocoder that computes their phase
    # as atan(imaginary / real) then outputs NaN for the whole waveform.
    signal = signal.astype(np.float64)
    samples = signal if signal.ndim == 2 else _view_as_complex(signal)
    frames = sliding_window_view(samples, int(length), axis=1)[:, :: int(step)]
    if window is not None:
        frames = frames * window
    return _view_as_real(_get_fft_function(False, bool(onesided))(frames))


def _compute_cosine_window(
    size: np.ndarray, coefficients: Sequence[float], periodic: int, output_datatype: int
) -> np.ndarray:
    count = int(to_scalar("size", size))
    check_at_least("size", count, 0)
    # The second half of a period mirrors the first.
    period = count if periodic else count - 1
    angles = 2 * np.pi * np.arange(period // 2 + 1) / period
    terms = (weight * np.cos(k * angles) for k, weight in enumerate(coefficients[1:], 1))
    first_half = cast_array(sum(terms, coefficients[0]), dtypes.from_onnx(output_datatype))
    return np.concatenate([first_half, first_half[: (period + 1) // 2][::-1]])[:count]


@register_kernel("HannWindow", since=17)
def hann_window(size: np.ndarray, *, periodic: int, output_datatype: int) -> np.ndarray:
    return _compute_cosine_window(size, (0.5, -0.5), periodic, output_datatype)


@register_kernel("HammingWindow", since=17)
def hamming_window(
    size: np.ndarray,
    *,
    periodic: int,
    output_datatype: int,
    alpha: float = 25 / 46,  # Fixed before opset 29, whose schema has other defaults.
    beta: float = 21 / 46,
) -> np.ndarray:
    return _compute_cosine_window(size, (alpha, -beta), periodic, output_datatype)


@register_kernel("BlackmanWindow", since=17)
def blackman_window(size: np.ndarray, *, periodic: int, output_datatype: int) -> np.ndarray:
    return _compute_cosine_window(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@register_kernel("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: np.ndarray,
    dft_length: np.ndarray,
    sample_rate: np.ndarray,
    lower_edge_hertz: np.ndarray,
    upper_edge_hertz: np.ndarray,
    *,
    output_datatype: int,
) -> np.ndarray:
    band_count = int(to_scalar("num_mel_bins", num_mel_bins))
    length = int(to_scalar("dft_length", dft_length))
    rate = int(to_scalar("sample_rate", sample_rate))
    low = float(to_scalar("lower_edge_hertz", lower_edge_hertz))
    high = float(to_scalar("upper_edge_hertz", upper_edge_hertz))
    check_at_least("num_mel_bins", band_count, 0)
    check_at_least("dft_length", length, 1)
    check_at_least("sample_rate", rate, 1)
    bin_count = length // 2 + 1
    if not 0 <= low <= high or (length + 1) * high / rate >= bin_count:
        raise ValueError(
            f"lower_edge_hertz is {low} and upper_edge_hertz is {high}; "
            f"expected an ascending range within the spectrum of sample_rate {rate}"
        )

    # Equal steps in mels are equal ratios of 700 + f. As in onnxruntime, the last corner is one step below the upper
    # edge, and every corner of a triangle is rounded down to a bin.
    ratio = (700 + high) / (700 + low)
    hertz = (700 + low) * ratio ** (np.arange(band_count + 2) / (band_count + 2)) - 700
    corners = ((length + 1) * hertz / rate).astype(np.intp)
    # Between two corners one triangle falls and the next rises. An extra column at each end receives the slopes that
    # belong to no band.
    bins = np.arange(corners[0], corners[-1])
    next_corner = np.searchsorted(corners, bins, "right")
    rising_weight = (bins - corners[next_corner - 1]) / (corners[next_corner] - corners[next_corner - 1])
    triangles = np.zeros((bin_count, band_count + 2), dtypes.from_onnx(output_datatype))
    triangles[bins, next_corner], triangles[bins, next_corner - 1] = rising_weight, 1 - rising_weight
    triangles[corners, np.arange(band_count + 2)] = 1  # Also covers a slope of zero width.
    return triangles[:, 1:-1]
