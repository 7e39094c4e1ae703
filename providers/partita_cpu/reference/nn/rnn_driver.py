"""Logic shared by the recurrent operators: directions, layouts, activations and variable sequence lengths."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from partita.operators.geometry.rnn import RnnAttributes, parse_rnn_attributes
from partita_cpu.reference.nn import activations as functions
from partita_cpu.reference.precision import cast_array, widen_array
from partita_cpu.reference.tensor.gather import reverse_sequence
from partita_cpu.reference.validation import check_lengths, check_rank, check_shape, get_option

Activation = Callable[[np.ndarray], np.ndarray]
State = tuple[np.ndarray, ...]  # The hidden state comes first; each is [batch, size].
StepFunction = Callable[[np.ndarray, State], State]
# Maps a direction's index and input to the projected input and the function that runs one time step.
Cell = Callable[[int, np.ndarray], tuple[np.ndarray, StepFunction]]

# Each activation function, with the default values of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., np.ndarray], dict[str, float]]] = {
    "relu": (functions.relu, {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (functions.sigmoid, {}),
    "softsign": (functions.softsign, {}),
    "softplus": (functions.softplus, {}),
    "leakyrelu": (functions.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (functions.thresholded_relu, {"alpha": 1.0}),
    "elu": (functions.elu, {"alpha": 1.0}),
    "hardsigmoid": (functions.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
}


def _bind_activations(attributes: RnnAttributes) -> list[list[Activation]]:
    """Return each direction's functions. Only a function that takes an alpha or a beta consumes one."""
    remaining = {"alpha": iter(attributes.alphas), "beta": iter(attributes.betas)}

    def bind_parameters(name: str) -> Activation:
        function, defaults = get_option("activation", name, _ACTIVATIONS)
        return functools.partial(function, **{key: next(remaining[key], default) for key, default in defaults.items()})

    return [list(map(bind_parameters, names)) for names in attributes.activations]


class RnnDriver:
    """Validates a recurrent node's input and common attributes, and runs a cell over the time steps."""

    def __init__(self, x: np.ndarray, hidden_size: int, cell_type: str, /, **attributes: Any) -> None:
        check_rank("X", x, 3)
        parsed = parse_rnn_attributes(cell_type, **attributes)
        if parsed.hidden_size not in (None, hidden_size):
            raise ValueError(f"hidden_size is {parsed.hidden_size}; expected {hidden_size}, from the shape of R")
        self._is_reversed, self.activations = parsed.is_reversed, _bind_activations(parsed)
        self._dtype, self._batch_first, self._clip = x.dtype, parsed.is_batch_first, parsed.clip
        self._x: np.ndarray = widen_array(x.swapaxes(0, 1) if self._batch_first else x)
        self.step_count, self.batch_size, self.input_size = self._x.shape
        self.hidden_size, self.direction_count = hidden_size, len(self._is_reversed)

    def get_operand(self, name: str, operand: np.ndarray | None, *shape: int) -> np.ndarray:
        """Check that `operand` has `shape` per direction and widen it; return zeros if it is omitted."""
        if operand is None:
            return np.zeros((self.direction_count, *shape), self._x.dtype)
        check_shape(name, operand, self.direction_count, *shape)
        return widen_array(operand)

    def clip_gates(self, gates: np.ndarray) -> np.ndarray:
        return gates if self._clip is None else np.clip(gates, -self._clip, self._clip)

    def run_cell(
        self,
        create_step: Cell,
        sequence_lens: np.ndarray | None,
        initial_states: Mapping[str, np.ndarray | None],
    ) -> tuple[np.ndarray, ...]:
        """Return the hidden state of every step, followed by the final value of each of `initial_states`."""
        lengths = np.full(self.batch_size, self.step_count) if sequence_lens is None else sequence_lens
        check_lengths("sequence_lens", lengths, self.batch_size, self.step_count)
        start_states = [self._get_initial_state(name, state) for name, state in initial_states.items()]
        final_states = np.zeros((len(start_states), *start_states[0].shape), self._x.dtype)
        y = np.zeros((self.step_count, *start_states[0].shape), self._x.dtype)

        max_length = int(lengths.max(initial=0))
        for index, is_reversed in enumerate(self._is_reversed if max_length else ()):
            x, outputs = self._x[:max_length], y[:max_length, index]
            projected, run_step = create_step(index, reverse_sequence(x, lengths) if is_reversed else x)
            state = tuple(start[index] for start in start_states)
            _run_steps(run_step, projected, state, lengths, outputs, final_states[:, index])
            if is_reversed:
                outputs[...] = reverse_sequence(outputs, lengths)

        if self._batch_first:
            y, final_states = y.transpose(2, 0, 1, 3), final_states.swapaxes(1, 2)
        return tuple(cast_array(result, self._dtype) for result in (y, *final_states))

    def _get_initial_state(self, name: str, state: np.ndarray | None) -> np.ndarray:
        if state is not None and self._batch_first:
            check_shape(name, state, self.batch_size, self.direction_count, self.hidden_size)
            state = state.swapaxes(0, 1)
        return self.get_operand(name, state, self.batch_size, self.hidden_size)


def _run_steps(
    run_step: StepFunction,
    projected: np.ndarray,
    state: State,
    lengths: np.ndarray,
    outputs: np.ndarray,
    final_states: np.ndarray,
) -> None:
    """Write `outputs` and `final_states`. As in onnxruntime, the state of an empty sequence is zero."""
    min_length = int(lengths.min())
    for time, row in enumerate(projected):
        state = run_step(row, state)
        if time >= min_length:
            state = tuple(np.where((time < lengths)[:, None], part, 0) for part in state)
        outputs[time] = state[0]
        if time + 1 >= min_length:
            is_last_step = lengths == time + 1
            for final, part in zip(final_states, state, strict=True):
                final[is_last_step] = part[is_last_step]
