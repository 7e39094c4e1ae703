"""The signal operators against onnxruntime."""

import numpy as np
import pytest

import partita
from tests.support.nodes import (
    assert_matches_onnxruntime,
    assert_outputs_match,
    make_normal,
    run_numpy,
)


@pytest.mark.parametrize("length", [None, np.int64(5), np.int64(16)])
@pytest.mark.parametrize("axis", [1, -2])
@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 1, 0)])
def test_dft(length, axis, parts, inverse, onesided):
    x, node = (
        make_normal(2, 6, 9, parts),
        {"inverse": inverse, "onesided": onesided, "tolerance": 1e-4},
    )
    assert_matches_onnxruntime("DFT", x, length, axis=axis, opset=17, **node)
    assert_matches_onnxruntime("DFT", x, length, np.int64(axis), opset=20, **node)


@pytest.mark.parametrize("length", [None, np.int64(8), np.int64(11)])
def test_onesided_inverse_dft(length):
    inputs = make_normal(2, 6, 2), length
    assert_matches_onnxruntime("DFT", *inputs, inverse=1, onesided=1, tolerance=1e-4)


@pytest.mark.parametrize("length", [5, 16])
def test_onesided_spectrum_is_truncated_or_padded_as_in_numpy(length):
    """onnxruntime differs from NumPy and PyTorch for these lengths."""
    x = make_normal(2, 6, 2)
    expected = np.fft.irfft(x[..., 0] + 1j * x[..., 1], length)[..., None]
    assert_outputs_match(run_numpy("DFT", x, np.int64(length), inverse=1, onesided=1), [expected])


@pytest.mark.parametrize("opset", [17, 20])
def test_default_dft_axis(opset):
    assert_matches_onnxruntime("DFT", make_normal(2, 4, 8, 1, dtype=np.float64), opset=opset)


@pytest.mark.parametrize(("shape", "onesided"), [((2, 50), 1), ((2, 50, 1), 1), ((1, 50, 1), 0)])
@pytest.mark.parametrize(("window", "length"), [(make_normal(20), None), (None, np.int64(16))])
def test_stft(shape, onesided, window, length):
    inputs = make_normal(*shape), np.int64(7), window, length
    assert_matches_onnxruntime("STFT", *inputs, onesided=onesided, tolerance=1e-4)


def test_stft_of_a_complex_signal_is_the_dft_of_each_frame():
    signal, window = make_normal(2, 12, 2), make_normal(4)
    expected = run_numpy("DFT", signal.reshape(2, 3, 4, 2) * window[:, None])
    assert_outputs_match(run_numpy("STFT", signal, np.int64(4), window, onesided=0), expected)


def test_stft_of_constant_signal_has_no_zero_bins():
    window = np.float32(0.5) - np.cos(np.arange(20, dtype=np.float32) * np.float32(np.pi / 10)) / 2
    signal = np.linspace(0.01, 0.2, 200, dtype=np.float32)[:, None].repeat(20, axis=1)
    (actual,) = run_numpy("STFT", signal, np.int64(5), window)
    assert actual.any(axis=-1).all()


def test_empty_float16_batch():
    actual = run_numpy("DFT", make_normal(0, 8, 1, dtype=np.float16), onesided=1)
    assert_outputs_match(actual, [np.empty((0, 5, 2), np.float16)])


@pytest.mark.parametrize("op_type", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("size", [np.int32(2), np.int64(11)])
def test_windows(op_type, periodic, size):
    assert_matches_onnxruntime(op_type, size, periodic=periodic, opset=17)


@pytest.mark.parametrize(
    ("sizes", "edges"),
    [((80, 400, 16000), (0, 8000)), ((12, 511, 22050), (125, 7600)), ((8, 16, 8192), (0, 4096))],
)
def test_mel_weight_matrix(sizes, edges):
    assert_matches_onnxruntime("MelWeightMatrix", *np.int64(sizes), *np.float32(edges))


@pytest.mark.parametrize(
    ("op_type", "inputs", "node", "cause"),
    [
        ("DFT", [make_normal(1, 4, 3)], {}, "last axis"),
        ("DFT", [make_normal(1, 4, 2)], {"onesided": 1}, "real signal"),
        ("DFT", [make_normal(1, 4, 2), None, np.int64(-1)], {}, "last axis"),
        ("DFT", [make_normal(1, 4, 2), np.int64(0)], {}, "positive"),
        ("STFT", [make_normal(1, 4, 1), np.int64(0)], {}, "frame_step"),
        ("STFT", [make_normal(1, 4, 1), np.int64(1), make_normal(5)], {}, "does not fit"),
        ("STFT", [make_normal(1, 9, 1), np.int64(1), make_normal(5), np.int64(4)], {}, "window"),
        ("HannWindow", [np.int64(-1)], {}, "size is -1; expected at least 0"),
        ("MelWeightMatrix", [*np.int64([8, 16, 100]), *np.float32([0, 90])], {}, "spectrum"),
    ],
)
def test_invalid_nodes(op_type, inputs, node, cause):
    with pytest.raises(partita.PartitaError, match=cause):
        run_numpy(op_type, *inputs, **node)
