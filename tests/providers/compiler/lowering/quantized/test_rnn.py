"""DynamicQuantizeLSTM on the compiled tier."""

import numpy as np
import pytest

import partita
from partita_cpu.compiled_tier import CompiledTier
from tests.support.cpu.compiled import ALL_LANES, assert_matches_numpy, create_compiled_session
from tests.support.lowering import create_model_with_weights, generate_integers

INPUT_SIZE = 6


def build_model(size, dtype, batches, directions=2, per_column=True, has_optional_inputs=True, steps=5):
    """Build a model with piecewise linear activations, so that both tiers round to the same quantized values."""
    rng, columns = np.random.default_rng(size), 4 * size

    def generate_normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def generate_inputs(batch):
        if not has_optional_inputs:
            return [generate_normal(steps, batch, INPUT_SIZE), None, None, None]
        x, lengths = generate_normal(steps, batch, INPUT_SIZE), rng.integers(0, steps, batch, np.int32)
        x[-1] *= 9  # This step is beyond every sequence length.
        return [x, lengths, *generate_normal(2, directions, batch, size)]

    w, r = (generate_integers(rng, dtype, directions, row_count, columns) for row_count in (INPUT_SIZE, size))
    shape, parameters = (directions, columns)[: 1 + per_column], []
    for row_count in INPUT_SIZE, size:
        scale = rng.uniform(0.005, 0.01, shape).astype(np.float32) / np.float32(row_count**0.5)
        parameters += scale, generate_integers(rng, dtype, *shape) * np.array(has_optional_inputs, dtype)
    peepholes = generate_normal(directions, 3 * size) if has_optional_inputs else None
    models = [
        create_model_with_weights(
            "DynamicQuantizeLSTM",
            *(x, w, r, None, *states, peepholes, *parameters),
            constants=[1, 2, *range(7, 12)],
            symbolic=True,
            outputs=3,
            domain="com.microsoft",
            opset=1,
            hidden_size=size,
            direction=["forward", "bidirectional"][directions - 1],
            activations=["HardSigmoid"] * 3 * directions,
        )
        for x, *states in map(generate_inputs, batches)
    ]
    return models[0][0], [feeds for _, feeds in models]


@pytest.mark.parametrize("lanes", ALL_LANES)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_all_optional_inputs(dtype, lanes):
    assert_matches_numpy(*build_model(21, dtype, [3, 1, 120]), lanes, tolerance=1e-6)


def test_symmetric_weights_with_one_scale():
    model, feed_sets = build_model(32, np.int8, [2, 101], directions=1, per_column=False, has_optional_inputs=False)
    assert_matches_numpy(model, feed_sets, tolerance=1e-6)


def test_small_batch_splits_weights_between_threads():
    assert_matches_numpy(*build_model(402, np.int8, [3], directions=1), tolerance=1e-6)


def test_without_int8_instructions(monkeypatch):
    monkeypatch.setattr(CompiledTier, "int8_operand_dtype", None)
    assert_matches_numpy(*build_model(21, np.uint8, [3, 60]), tolerance=1e-6)


def test_out_of_range_length_raises():
    model, [feeds] = build_model(4, np.int8, [3])
    next(array for array in feeds.values() if array.dtype == np.int32)[1] = 6
    with pytest.raises(partita.PartitaError, match="sequence_lens"):
        create_compiled_session(model).run(None, feeds)
