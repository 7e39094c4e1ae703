"""RNN, GRU and LSTM: one matmul projects the whole input, and a `Recurrence` runs the time steps."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from partita.ir import dtypes
from partita.ir.dims import Shape
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo
from partita.operators.geometry.rnn import parse_rnn_attributes
from partita.utils.signals import suppress_errors
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import Index, Scalar, apply_function
from partita_compiler.ir.templates import GateProjection, Phase, Recurrence, RecurrentState
from partita_compiler.ir.tensors import Tensor, get_indices, linearize_index, make_axes, transpose_tensor
from partita_compiler.lowering.common import clamp_scalar
from partita_compiler.lowering.nn import activations
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.validation import check_length, check_shape
from partita_compiler.passes.contractions import make_contraction

OptionalTensor = Tensor | None

_ACTIVATIONS: dict[str, Callable[[Scalar], Scalar]] = {
    "sigmoid": activations.sigmoid,
    "tanh": functools.partial(apply_function, "tanh"),
    "relu": activations.relu,
    "hardsigmoid": functools.partial(activations.hard_sigmoid, alpha=0.2, beta=0.5),
}
_OPERATOR_SPECIFIC_ATTRIBUTES = ("input_forget", "linear_before_reset")


def is_supported_rnn(node: Node) -> bool:
    shared = {name: value for name, value in node.attributes.items() if name not in _OPERATOR_SPECIFIC_ATTRIBUTES}
    with suppress_errors(TypeError, ValueError):  # The reference reports unknown and invalid attributes.
        parsed = parse_rnn_attributes(node.op_type.removeprefix("DynamicQuantize"), **shared)
        names, *other_names = set(parsed.activations)
        return not (other_names or parsed.alphas or parsed.betas) and _ACTIVATIONS.keys() >= set(names)
    return False


RNN_TRAITS: dict[str, Any] = {
    "since": 7,
    "primitive": Recurrence,
    "unsupported_dtypes": [dtypes.FLOAT64],
    "predicate": is_supported_rnn,
    "limits": "Sigmoid, Tanh, Relu and the default HardSigmoid, the same in both directions",
}


def _ensure_row_major(x: Tensor) -> Tensor:
    """Materialize `x` if it is a permuting view, so that time and batch form one contiguous row axis.

    Otherwise the matmul's rows are contiguous for one batch only, and a small batch would underfill its tiles.
    """
    indices = get_indices(make_axes(x.shape))
    element = x[indices]
    if not isinstance(element, tensors.Load):
        return x
    is_row_major = linearize_index(element.indices, element.tensor.shape) == linearize_index(indices, x.shape)
    return x if is_row_major else tensors.materialize_tensor(x, (0, 1, 2))


class Cell:
    """Builds the expressions that all recurrent operators share, each for one hidden unit at one time step."""

    def __init__(
        self,
        cell_type: str,
        gate_count: int,
        operands: tuple[Tensor, Tensor, Tensor, OptionalTensor],
        attributes: Mapping[str, Any],
    ) -> None:
        x, w, self._r, self._b = operands
        parsed = parse_rnn_attributes(cell_type, **attributes)
        self._is_batch_first, self._clip, self._is_reversed = parsed.is_batch_first, parsed.clip, parsed.is_reversed
        self.activations = [_ACTIVATIONS[name] for name in parsed.activations[0]]
        x = transpose_tensor(x, (1, 0, 2)) if self._is_batch_first else x
        steps, batch, input_size = x.shape
        self._gate_count = gate_count
        self.hidden_size = int(self._r.shape[-1]) if parsed.hidden_size is None else parsed.hidden_size
        self.direction_count, rows = len(self._is_reversed), gate_count * self.hidden_size
        check_shape("W", w, self.direction_count, rows, input_size)
        check_shape("R", self._r, self.direction_count, rows, self.hidden_size)
        check_shape("B", self._b, self.direction_count, 2 * rows)
        self._projected = self._project_input(_ensure_row_major(x), w)
        self._shape: Shape = steps, self.direction_count, batch, self.hidden_size
        self._axes = make_axes(self._shape)
        self._time, self._direction, self._batch_index, self._unit = get_indices(self._axes)
        [self._reduction_axis] = make_axes((self.hidden_size,))

    def _project_input(self, x: Tensor, w: Tensor) -> Tensor:
        """Return the input projection, with axes [time, batch, direction, weight row]."""
        return make_contraction(
            (*x.shape[:2], *w.shape[:2]), x.shape[2:], lambda i, k: x[[*i[:2], *k]], lambda i, k: w[[*i[2:], *k]]
        )

    def _get_recurrent_matmul(self, gate: int) -> Scalar:
        return GateProjection(gate, dtypes.FLOAT32)

    def load_parameter(self, table: OptionalTensor, gate: int) -> Scalar:
        """Load the entry for `gate` from `table`, which has one row per direction; 0 if `table` is omitted."""
        if table is None:
            return scalars.make_literal(0, dtypes.FLOAT32)
        return table[[self._direction, gate * self.hidden_size + self._unit]]

    def compute_input_term(self, gate: int) -> Scalar:
        indices = self._time, self._batch_index, self._direction, gate * self.hidden_size + self._unit
        return self._projected[indices] + self.load_parameter(self._b, gate)

    def compute_recurrent_term(self, gate: int, first_gate: int = 0) -> Scalar:
        """Return the projected state plus its bias. `first_gate` is the first gate of the phase."""
        return self._get_recurrent_matmul(gate - first_gate) + self.load_parameter(self._b, self._gate_count + gate)

    def compute_preactivation(self, gate: int) -> Scalar:
        return self.compute_input_term(gate) + self.compute_recurrent_term(gate)

    def apply_activation(self, activation_index: int, preactivation: Scalar) -> Scalar:
        if self._clip is not None:
            preactivation = clamp_scalar(preactivation, -self._clip, self._clip)
        return self.activations[activation_index](preactivation)

    def create_phase(self, operand: int, gates: range, state_updates: Mapping[int, Scalar]) -> Phase:
        [gate] = make_axes((len(gates),))
        gate_index, reduction_index = get_indices((gate, self._reduction_axis))
        row = (gates.start + gate_index) * self.hidden_size + self._unit
        return Phase(operand, gate, self._r[[self._direction, row, reduction_index]], tuple(state_updates.items()))

    def build_outputs(
        self, phases: Sequence[Phase], lengths: OptionalTensor, *initial_states: OptionalTensor
    ) -> list[Tensor]:
        """Return the hidden state of every step, then the final value of each state."""
        steps, *state_shape = self._shape
        length = self._load_length(lengths)
        initial = [self._load_initial_state(start) for start in initial_states]
        shape = (steps + len(initial_states), *state_shape)
        axes, time = (*make_axes(shape[:1]), *self._axes[1:]), self._axes[0]
        source = Recurrence(axes, time, self._reduction_axis, self._is_reversed, length, tuple(initial), tuple(phases))
        rows = Tensor(dtypes.FLOAT32, shape, source, order=(0, 1, 2, 3))

        def get_final_state(state_index: int) -> Tensor:
            state = tensors.compute_tensor(tuple(state_shape), lambda i: rows[[steps + state_index, *i]])
            return transpose_tensor(state, (1, 0, 2)) if self._is_batch_first else state

        y = tensors.compute_tensor(self._shape, rows.__getitem__)
        y = transpose_tensor(y, (2, 0, 1, 3)) if self._is_batch_first else y
        return [y, *map(get_final_state, range(len(initial_states)))]

    def _load_length(self, lengths: OptionalTensor) -> Scalar:
        steps, _, batch, _ = self._shape
        if lengths is None:
            return Index(steps)
        check_shape("sequence_lens", lengths, batch)
        return check_length(lengths[[self._batch_index]], steps)

    def _load_initial_state(self, state: OptionalTensor) -> Scalar:
        if state is None:
            return scalars.make_literal(0, dtypes.FLOAT32)
        state = transpose_tensor(state, (1, 0, 2)) if self._is_batch_first else state
        check_shape("the initial state", state, *self._shape[1:])
        return state[[self._direction, self._batch_index, self._unit]]


@lowering("RNN", **RNN_TRAITS)
def rnn(
    out: ValueInfo,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: OptionalTensor = None,
    sequence_lens: OptionalTensor = None,
    initial_h: OptionalTensor = None,
    **attributes: Any,
) -> list[Tensor]:
    cell = Cell("RNN", 1, (x, w, r, b), attributes)
    phase = cell.create_phase(0, range(1), {0: cell.apply_activation(0, cell.compute_preactivation(0))})
    return cell.build_outputs([phase], sequence_lens, initial_h)


@lowering("GRU", **RNN_TRAITS)
def gru(
    out: ValueInfo,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: OptionalTensor = None,
    sequence_lens: OptionalTensor = None,
    initial_h: OptionalTensor = None,
    *,
    linear_before_reset: int,
    **attributes: Any,
) -> list[Tensor]:
    cell = Cell("GRU", 3, (x, w, r, b), attributes)
    update, reset = (cell.apply_activation(0, cell.compute_preactivation(gate)) for gate in range(2))

    def compute_hidden(update: Scalar, recurrent_term: Scalar) -> Scalar:
        return (1 - update) * cell.apply_activation(
            1, cell.compute_input_term(2) + recurrent_term
        ) + update * RecurrentState(0)

    if linear_before_reset:
        phase = cell.create_phase(0, range(3), {0: compute_hidden(update, reset * cell.compute_recurrent_term(2))})
        return cell.build_outputs([phase], sequence_lens, initial_h)
    # The candidate's matmul depends on the reset gate, so two extra states carry the gates to a second phase.
    gate_phase = cell.create_phase(0, range(2), {1: update, 2: reset * RecurrentState(0)})
    hidden = compute_hidden(RecurrentState(1), cell.compute_recurrent_term(2, first_gate=2))
    phases = [gate_phase, cell.create_phase(2, range(2, 3), {0: hidden})]
    return cell.build_outputs(phases, sequence_lens, initial_h, None, None)[:2]


@lowering("LSTM", **RNN_TRAITS)
def lstm(
    out: ValueInfo,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: OptionalTensor = None,
    sequence_lens: OptionalTensor = None,
    initial_h: OptionalTensor = None,
    initial_c: OptionalTensor = None,
    p: OptionalTensor = None,
    *,
    input_forget: int,
    **attributes: Any,
) -> list[Tensor]:
    cell = Cell("LSTM", 4, (x, w, r, b), attributes)
    return build_lstm(cell, sequence_lens, initial_h, initial_c, p, input_forget)


def build_lstm(
    cell: Cell,
    lengths: OptionalTensor,
    initial_h: OptionalTensor,
    initial_c: OptionalTensor,
    p: OptionalTensor,
    input_forget: int,
) -> list[Tensor]:
    check_shape("P", p, cell.direction_count, 3 * cell.hidden_size)
    input_index, output_index, forget_index, candidate_index = range(4)  # ONNX's gate order.

    def compute_gate(gate_index: int, cell_state: Scalar) -> Scalar:
        preactivation = cell.compute_preactivation(gate_index)
        if p is not None:
            preactivation += cell.load_parameter(p, gate_index) * cell_state
        return cell.apply_activation(0, preactivation)

    input_gate = compute_gate(input_index, RecurrentState(1))
    forget_gate = 1 - input_gate if input_forget else compute_gate(forget_index, RecurrentState(1))
    c = forget_gate * RecurrentState(1) + input_gate * cell.apply_activation(
        1, cell.compute_preactivation(candidate_index)
    )
    h = compute_gate(output_index, c) * cell.activations[2](c)
    return cell.build_outputs([cell.create_phase(0, range(4), {0: h, 1: c})], lengths, initial_h, initial_c)
