"""Published text-to-speech models match onnxruntime.

Vocoders amplify rounding errors, so the tolerance derives from onnxruntime's difference with its optimizer on and off.
"""

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import partita
from tests.support.nodes import create_onnxruntime_session, make_floats, make_ints, make_normal

pytestmark = pytest.mark.full

GENERATOR = "/decoder/decoder/generator"
PITCH = "/encoder/F0_proj/Conv_output_0"
SPECTRUM = f"{GENERATOR}/STFT_output_0"
PHASE = f"{GENERATOR}/Where_1_output_0"

KOKORO_FEEDS = {
    "input_ids": make_ints(0, 50, 83, 54, 156, 57, 135, 0)[None],
    "style": 0.1 * make_normal(1, 256),
    "speed": make_floats(1),
}


def compute_relative_error(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def measure_errors(model, feeds):
    """Return the errors of Partita and of optimized onnxruntime against unoptimized onnxruntime, per output."""
    unoptimized = create_onnxruntime_session(model).run(None, feeds)
    optimized = onnxruntime.InferenceSession(model).run(None, feeds)
    actual = partita.InferenceSession(model).run(None, feeds)
    return [
        (compute_relative_error(partita_result, expected), compute_relative_error(onnxruntime_result, expected))
        for partita_result, onnxruntime_result, expected in zip(actual, optimized, unoptimized, strict=True)
    ]


def assert_close(error, baseline_error, ceiling):
    assert error < min(max(5 * baseline_error, 1e-5), ceiling), f"onnxruntime's own error is {baseline_error}"


@pytest.fixture
def kokoro():
    return onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))


def test_piper():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    feeds = {
        "input": np.random.default_rng(0).integers(14, 60, (1, 24)),
        "input_lengths": make_ints(24),
        "scales": make_floats(0, 1, 0),  # No noise, in the sound or in the durations.
    }
    (waveform,) = measure_errors(hf_hub_download("rhasspy/piper-voices", voice), feeds)
    assert_close(*waveform, ceiling=1e-3)


def test_kokoro(kokoro):
    """The waveform depends on the phase of bins that hold only rounding noise, so its bound is loose."""
    kokoro.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (PITCH, SPECTRUM))
    waveform, pitch, spectrum = measure_errors(kokoro.SerializeToString(), KOKORO_FEEDS)
    assert_close(*pitch, ceiling=1e-4)
    assert_close(*spectrum, ceiling=1e-2)
    assert_close(*waveform, ceiling=1.5)  # Rules out NaN, and a wrong length or loudness.


def test_kokoro_with_fixed_phase(kokoro):
    graph = kokoro.graph
    graph.output.add(name=PHASE)
    (phase,) = create_onnxruntime_session(kokoro.SerializeToString()).run([PHASE], KOKORO_FEEDS)
    graph.output.pop()
    graph.node.remove(next(node for node in graph.node if PHASE in node.output))
    graph.input.append(onnx.helper.make_tensor_value_info(PHASE, onnx.TensorProto.FLOAT, phase.shape))
    (waveform,) = measure_errors(kokoro.SerializeToString(), {**KOKORO_FEEDS, PHASE: phase})
    assert_close(*waveform, ceiling=1e-2)
