"""The recurrent operators against onnxruntime, over random combinations of their options."""

import numpy as np
import pytest

import partita
from tests.support.nodes import (
    assert_matches_onnxruntime,
    assert_outputs_match,
    make_normal,
    run_numpy,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ACTIVATION_COUNTS = {"RNN": 1, "GRU": 2, "LSTM": 3}
WITHOUT_PARAMETERS = ["Tanh", "Sigmoid", "Relu", "Softsign"]
WITH_ALPHA = ["LeakyRelu", "Elu", "ThresholdedRelu"]
WITH_ALPHA_AND_BETA = ["HardSigmoid", "ScaledTanh", "Affine"]
STEPS, BATCH, WIDTH, HIDDEN = 5, 3, 4, 6


def draw_values(generator, *shape):
    return (0.4 * generator.standard_normal(shape)).astype(np.float32)


def make_random_node(op_type, generator, extra_width=0):
    """Draw inputs and attributes; each optional one is present with probability 0.5."""

    def omit_randomly(value):
        return value if generator.random() < 0.5 else None

    direction = str(generator.choice(["forward", "reverse", "bidirectional"]))
    count, rows = 1 + (direction == "bidirectional"), GATES[op_type] * HIDDEN
    inputs = [
        draw_values(generator, STEPS, BATCH, WIDTH),
        draw_values(generator, count, rows, WIDTH + extra_width),
        draw_values(generator, count, rows, HIDDEN),
        omit_randomly(draw_values(generator, count, 2 * rows)),
        omit_randomly(generator.integers(0, STEPS + 1, BATCH, np.int32)),
        omit_randomly(draw_values(generator, count, BATCH, HIDDEN)),
    ]
    node = {"direction": direction, "hidden_size": HIDDEN, "clip": omit_randomly(0.5), "outputs": 2}
    if op_type == "GRU":
        node["linear_before_reset"] = omit_randomly(1)
    if op_type == "LSTM":
        inputs += [omit_randomly(draw_values(generator, count, BATCH, HIDDEN))]
        inputs += [omit_randomly(draw_values(generator, count, 3 * HIDDEN))]
        node |= {"input_forget": omit_randomly(1), "outputs": 3}
    return inputs, node


def make_random_activations(op_type, directions, generator):
    # onnxruntime's RNN reads one alpha and one beta for each direction, needed or not.
    choices = WITH_ALPHA_AND_BETA if op_type == "RNN" else WITHOUT_PARAMETERS + WITH_ALPHA + WITH_ALPHA_AND_BETA
    names = generator.choice(choices, directions * ACTIVATION_COUNTS[op_type]).tolist()
    alphas = generator.uniform(0.1, 0.9, sum(name not in WITHOUT_PARAMETERS for name in names)).tolist()
    betas = generator.uniform(0.1, 0.9, sum(name in WITH_ALPHA_AND_BETA for name in names)).tolist()
    return {
        "activations": names,
        "activation_alpha": alphas or None,
        "activation_beta": betas or None,
    }


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("seed", range(40))
def test_random_options(op_type, seed):
    generator = np.random.default_rng(seed)
    inputs, node = make_random_node(op_type, generator)
    if seed % 2:
        node |= make_random_activations(op_type, len(inputs[1]), generator)
    assert_matches_onnxruntime(op_type, *inputs, opset=[7, 14, 22][seed % 3], **node)


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("seed", range(4))
def test_batch_first_layout(op_type, seed):
    inputs, node = make_random_node(op_type, np.random.default_rng(seed))
    y, *states = run_numpy(op_type, *inputs, **node)
    swapped = [x.swapaxes(0, 1) if x is not None and index in (0, 5, 6) else x for index, x in enumerate(inputs)]
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    assert_outputs_match(run_numpy(op_type, *swapped, layout=1, **node), expected)


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_precisions(op_type, dtype):
    def cast_floats(arrays, dtype):
        return [x if x is None or x.dtype == np.int32 else x.astype(dtype) for x in arrays]

    inputs, node = make_random_node(op_type, np.random.default_rng(1))
    inputs = cast_floats(inputs, dtype)
    expected = cast_floats(run_numpy(op_type, *cast_floats(inputs, np.float32), **node), dtype)
    assert_outputs_match(run_numpy(op_type, *inputs, **node), expected)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (2, 0)])
def test_empty_input(steps, batch):
    actual = run_numpy("GRU", make_normal(steps, batch, 4), make_normal(1, 9, 4), make_normal(1, 9, 3), outputs=2)
    shapes = (steps, 1, batch, 3), (1, batch, 3)
    assert_outputs_match(actual, [np.zeros(shape, np.float32) for shape in shapes])


@pytest.mark.parametrize("seed", range(12))
def test_attention_lstm(seed):
    generator = np.random.default_rng(seed)
    memory_size, key_size, layer_size = 3, 4, seed % 2 * 2
    inputs, node = make_random_node("LSTM", generator, extra_width=layer_size or memory_size)
    count = len(inputs[1])
    inputs[4] = generator.integers(1, STEPS + 1, BATCH, np.int32)
    shapes = (count, HIDDEN, key_size), (count, memory_size, key_size), (count, key_size), (BATCH, 7, memory_size)
    inputs += [draw_values(generator, *shape) for shape in shapes]
    inputs += [generator.integers(1, 8, BATCH, np.int32)]
    inputs += [draw_values(generator, count, HIDDEN + memory_size, layer_size) if layer_size else None]
    assert_matches_onnxruntime("AttnLSTM", *inputs, domain="com.microsoft", opset=1, **node)


@pytest.mark.parametrize("seed", range(12))
def test_dynamically_quantized_lstm(seed):
    generator = np.random.default_rng(seed)
    inputs, node = make_random_node("LSTM", generator)
    shape = (len(inputs[1]), 4 * HIDDEN)[: 1 + seed % 2]
    for index in (1, 2):
        inputs[index] = np.ascontiguousarray(inputs[index].mT * 30).astype(np.int8)
        inputs += [
            generator.uniform(0.01, 0.03, shape).astype(np.float32),
            np.zeros(shape, np.int8),
        ]
    node |= {"domain": "com.microsoft", "opset": 1}
    assert_matches_onnxruntime("DynamicQuantizeLSTM", *inputs, **node)


@pytest.mark.parametrize(
    ("optional_inputs", "node", "cause"),
    [
        ([], {"direction": "sideways"}, "direction 'sideways'"),
        ([], {"direction": "bidirectional"}, "W has shape"),
        ([], {"hidden_size": 5}, "hidden_size"),
        ([], {"activations": ["Tanh", "Cube"]}, "cube"),
        ([], {"activations": ["Tanh"]}, "2 activations"),
        ([make_normal(1, 9)], {}, "B has shape"),
        ([None, np.array([1, 6], np.int32)], {}, "sequence_lens"),
        ([None, None, make_normal(1, 1, 3)], {}, "initial_h"),
    ],
)
def test_invalid_nodes(optional_inputs, node, cause):
    with pytest.raises(partita.PartitaError, match=cause):
        run_numpy("GRU", make_normal(5, 2, 4), make_normal(1, 9, 4), make_normal(1, 9, 3), *optional_inputs, **node)
