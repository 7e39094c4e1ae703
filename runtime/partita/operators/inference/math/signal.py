"""Shape rules of the signal operators."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo, get_scalar
from partita.operators.geometry.signal import get_dft_geometry, get_stft_geometry
from partita.operators.inference.registry import register_rule


@register_rule("DFT", since=17, shape_inputs=[1, 2])
def dft(x: ValueInfo, dft_length: ValueInfo | None = None, axis: Any = None, *, inverse: int, onesided: int) -> Shape:
    return get_dft_geometry(x.dims, dft_length, axis, inverse, onesided)[2]


@register_rule("STFT", since=17, shape_inputs=[1, 3])
def stft(
    signal: ValueInfo,
    frame_step: ValueInfo,
    window: ValueInfo | None = None,
    frame_length: ValueInfo | None = None,
    *,
    onesided: int,
) -> Shape:
    window_shape = None if window is None else window.dims
    return get_stft_geometry(signal.dims, frame_step, window_shape, frame_length, onesided)[2]


@register_rule("HannWindow", "HammingWindow", "BlackmanWindow", since=17, shape_inputs=[0])
def infer_window(size: ValueInfo, **_: Any) -> Shape:
    return (get_scalar(size),)


@register_rule("MelWeightMatrix", since=17, shape_inputs=[0, 1])
def mel_weight_matrix(num_mel_bins: ValueInfo, dft_length: ValueInfo, *_: ValueInfo, **__: Any) -> Shape:
    return get_scalar(dft_length) // 2 + 1, get_scalar(num_mel_bins)
