"""RNN, GRU, LSTM and onnxruntime's AttnLSTM.

Each projects a direction's entire input in one matmul, which leaves one small matmul per time step.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from partita_cpu.reference.math.matmul import matmul
from partita_cpu.reference.nn.activations import softmax
from partita_cpu.reference.nn.rnn_driver import Cell, RnnDriver, State, StepFunction
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_lengths, check_rank, check_shape

Operand = np.ndarray | None
Outputs = tuple[np.ndarray, ...]
MatMulFunction = Callable[[np.ndarray], np.ndarray]


def get_axis_size(name: str, operand: np.ndarray, axis: int = -1) -> int:
    check_rank(name, operand, 3)
    return operand.shape[axis]


def _get_gate_weights(
    driver: RnnDriver, gate_count: int, w: np.ndarray, r: np.ndarray, extra_input_size: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Validate W and R, and transpose them for use as right operands."""
    rows = gate_count * driver.hidden_size
    w = driver.get_operand("W", w, rows, driver.input_size + extra_input_size)
    return w.mT, driver.get_operand("R", r, rows, driver.hidden_size).mT


def _get_biases(driver: RnnDriver, gate_count: int, b: Operand) -> tuple[np.ndarray, np.ndarray]:
    """Split B into the input bias and the recurrent bias."""
    rows = gate_count * driver.hidden_size
    biases = driver.get_operand("B", b, 2 * rows)
    return biases[:, :rows], biases[:, rows:]


@register_kernel("RNN", since=7)
def rnn(
    x: np.ndarray,
    w: np.ndarray,
    r: np.ndarray,
    b: Operand = None,
    sequence_lens: Operand = None,
    initial_h: Operand = None,
    **attributes: Any,
) -> Outputs:
    driver = RnnDriver(x, get_axis_size("R", r), "RNN", **attributes)
    w, r = _get_gate_weights(driver, 1, w, r)
    bias = np.add(*_get_biases(driver, 1, b))

    def create_step(index: int, inputs: np.ndarray) -> tuple[np.ndarray, StepFunction]:
        (activate,) = driver.activations[index]

        def run_step(row: np.ndarray, state: State) -> State:
            return (activate(driver.clip_gates(row + state[0] @ r[index])),)

        return matmul(inputs, w[index]) + bias[index], run_step

    return driver.run_cell(create_step, sequence_lens, {"initial_h": initial_h})


@register_kernel("GRU", since=7)
def gru(
    x: np.ndarray,
    w: np.ndarray,
    r: np.ndarray,
    b: Operand = None,
    sequence_lens: Operand = None,
    initial_h: Operand = None,
    *,
    linear_before_reset: int,
    **attributes: Any,
) -> Outputs:
    driver = RnnDriver(x, get_axis_size("R", r), "GRU", **attributes)
    w, r = _get_gate_weights(driver, 3, w, r)
    input_bias, hidden_bias = _get_biases(driver, 3, b)
    size = driver.hidden_size

    def create_step(index: int, inputs: np.ndarray) -> tuple[np.ndarray, StepFunction]:
        activate_gate, activate = driver.activations[index]
        gate_weights, candidate_weights = np.split(r[index], [2 * size], axis=1)
        gate_bias, candidate_bias = np.split(hidden_bias[index], [2 * size])
        bias = input_bias[index].copy()
        bias[: 2 * size] += gate_bias

        def run_step(row: np.ndarray, state: State) -> State:
            (h,) = state
            gates = activate_gate(driver.clip_gates(row[:, : 2 * size] + h @ gate_weights))
            update, reset = gates[:, :size], gates[:, size:]
            if linear_before_reset:
                recurrent_term = reset * (h @ candidate_weights + candidate_bias)
            else:
                recurrent_term = (reset * h) @ candidate_weights + candidate_bias
            candidate = activate(driver.clip_gates(row[:, 2 * size :] + recurrent_term))
            return ((1 - update) * candidate + update * h,)

        return matmul(inputs, w[index]) + bias, run_step

    return driver.run_cell(create_step, sequence_lens, {"initial_h": initial_h})


def create_lstm_cell(
    driver: RnnDriver,
    create_matmuls: Callable[[int], tuple[MatMulFunction, MatMulFunction]],
    b: Operand,
    p: Operand,
    input_forget: int,
) -> Cell:
    """Create an LSTM cell. `create_matmuls` returns the functions that multiply by a direction's W and R."""
    size = driver.hidden_size
    bias = np.add(*_get_biases(driver, 4, b))
    peepholes = driver.get_operand("P", p, 3 * size).reshape(driver.direction_count, 3, size)
    # The order in which ONNX stores the gates.
    input_gate, output_gate, forget_gate, cell_gate = (np.s_[:, k * size : (k + 1) * size] for k in range(4))

    def create_step(index: int, inputs: np.ndarray) -> tuple[np.ndarray, StepFunction]:
        activate_gate, activate, activate_cell = driver.activations[index]
        multiply_w, multiply_r = create_matmuls(index)
        input_peephole, output_peephole, forget_peephole = peepholes[index]

        def run_step(row: np.ndarray, state: State) -> State:
            h, c = state
            sums = multiply_r(h) + row
            if p is not None:
                sums[input_gate] += input_peephole * c
                sums[forget_gate] += forget_peephole * c
            clipped = driver.clip_gates(sums)
            gates = activate_gate(clipped[:, : 3 * size])
            forget = 1 - gates[input_gate] if input_forget else gates[forget_gate]
            c = forget * c + gates[input_gate] * activate(clipped[cell_gate])
            if p is not None:  # The output gate's peephole uses the new cell state.
                gates[output_gate] = activate_gate(driver.clip_gates(sums[output_gate] + output_peephole * c))
            return gates[output_gate] * activate_cell(c), c

        return multiply_w(inputs) + bias[index], run_step

    return create_step


def _create_float_matmuls(w: np.ndarray, r: np.ndarray) -> Callable[[int], tuple[MatMulFunction, MatMulFunction]]:
    return lambda index: (lambda x: matmul(x, w[index]), lambda h: h @ r[index])


@register_kernel("LSTM", since=7)
def lstm(
    x: np.ndarray,
    w: np.ndarray,
    r: np.ndarray,
    b: Operand = None,
    sequence_lens: Operand = None,
    initial_h: Operand = None,
    initial_c: Operand = None,
    p: Operand = None,
    *,
    input_forget: int,
    **attributes: Any,
) -> Outputs:
    driver = RnnDriver(x, get_axis_size("R", r), "LSTM", **attributes)
    create_step = create_lstm_cell(
        driver, _create_float_matmuls(*_get_gate_weights(driver, 4, w, r)), b, p, input_forget
    )
    return driver.run_cell(create_step, sequence_lens, {"initial_h": initial_h, "initial_c": initial_c})


def _create_memory_mask(memory: np.ndarray, lengths: Operand) -> np.ndarray:
    """Return the mask of the memory steps that each sequence may attend to."""
    batch_size, step_count, _ = memory.shape
    lengths = np.full(batch_size, step_count) if lengths is None else lengths
    check_lengths("memory_seq_lens", lengths, batch_size, step_count, min_length=1)
    return np.arange(step_count) < lengths[:, None]


@register_kernel("AttnLSTM", domain="com.microsoft", dtypes=("float32", "float64"))
def attn_lstm(
    x: np.ndarray,
    w: np.ndarray,
    r: np.ndarray,
    b: Operand,
    sequence_lens: Operand,
    initial_h: Operand,
    initial_c: Operand,
    p: Operand,
    query_weights: np.ndarray,
    memory_weights: np.ndarray,
    score_weights: np.ndarray,
    memory: np.ndarray,
    memory_seq_lens: Operand = None,
    layer_weights: Operand = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> Outputs:
    """Run an LSTM whose input is concatenated with the previous step's additive attention over `memory`."""
    driver = RnnDriver(x, get_axis_size("R", r), "LSTM", **attributes)
    memory_size, key_size = get_axis_size("M", memory), get_axis_size("QW", query_weights)
    attention_size = memory_size if layer_weights is None else get_axis_size("AW", layer_weights)
    check_shape("M", memory, driver.batch_size, memory.shape[1], memory_size)
    check_shape("QW", query_weights, driver.direction_count, driver.hidden_size, key_size)
    check_shape("MW", memory_weights, driver.direction_count, memory_size, key_size)
    check_shape("V", score_weights, driver.direction_count, key_size)
    if layer_weights is not None:
        check_shape("AW", layer_weights, driver.direction_count, driver.hidden_size + memory_size, attention_size)
    w, r = _get_gate_weights(driver, 4, w, r, attention_size)
    create_lstm_step = create_lstm_cell(driver, _create_float_matmuls(w[:, : driver.input_size], r), b, p, input_forget)
    memory_mask = _create_memory_mask(memory, memory_seq_lens)
    memory = np.where(memory_mask[..., None], memory, 0)

    def create_step(index: int, inputs: np.ndarray) -> tuple[np.ndarray, StepFunction]:
        projected, run_lstm_step = create_lstm_step(index, inputs)
        keys = matmul(memory, memory_weights[index])
        attention = np.zeros((driver.batch_size, attention_size), projected.dtype)

        def run_step(row: np.ndarray, state: State) -> State:
            nonlocal attention
            h, c = run_lstm_step(row + attention @ w[index, driver.input_size :], state)
            scores = np.tanh(keys + (h @ query_weights[index])[:, None]) @ score_weights[index]
            alignment = softmax(np.where(memory_mask, scores, -np.inf), axis=1)
            attention = (alignment[:, None] @ memory)[:, 0]
            if layer_weights is not None:
                attention = np.hstack([h, attention]) @ layer_weights[index]
            return h, c

        return projected, run_step

    return driver.run_cell(create_step, sequence_lens, {"initial_h": initial_h, "initial_c": initial_c})
