"""Primitives with dedicated kernels, because the order in which their elements are written matters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Shape, Symbol
from partita_compiler.ir import tensors
from partita_compiler.ir.scalars import Index, Scalar
from partita_compiler.ir.tensors import Axes, Indices, Operands, Template, Tensor


@dataclass(eq=False)
class Scatter(Template):
    """Start from `initial`, then update one element for each value of `loops`, in row-major order.

    The element at `target_indices` becomes `value`, or function(element at `source_indices`, value) if there is a
    `function`. Scatter operators and cumulative sums lower to this.
    """

    initial: Scalar
    loops: Axes
    target_indices: tuple[Scalar, ...]  # An `Index` for each axis.
    source_indices: tuple[Scalar, ...]
    value: Scalar
    function: str | None

    def get_operands(self) -> Operands:
        loops, updates = tensors.drop_unit_axes(self.loops), (*self.target_indices, *self.source_indices, self.value)
        return [(self.initial, tensors.drop_unit_axes(self.axes)), *((expression, loops) for expression in updates)]


@dataclass(eq=False)
class TopK(Template):
    """Along `rank_axis`, the first values of `candidate_axis` in a stable sort by `value`. NaN sorts as greatest."""

    rank_axis: Symbol
    candidate_axis: Symbol
    value: Scalar
    is_descending: bool

    @property
    def rows(self) -> Axes:
        return tensors.drop_unit_axes([axis for axis in self.axes if axis is not self.rank_axis])

    def get_operands(self) -> Operands:
        return [(self.value, (*self.rows, self.candidate_axis))]


@dataclass(eq=False)
class PairwiseCoupling(Template):
    """Each row's class probabilities, computed iteratively from the probabilities of its class pairs."""

    pair_axis: Symbol
    pair_probability: Scalar  # A function of the row and the pair.

    def get_operands(self) -> Operands:
        return [(self.pair_probability, None)]


@dataclass(eq=False)
class RecurrentState(Scalar):
    """One hidden unit of a recurrence's state, before the current phase."""

    state_index: int
    dtype = dtypes.FLOAT32


@dataclass(eq=False)
class GateProjection(Scalar):
    """One hidden unit of the matmul of a state and one gate's weights."""

    gate: int
    dtype: np.dtype


@dataclass(eq=False)
class StateExtremum(Scalar):
    """The minimum or maximum of 0 and all elements of state 0, over the batch.

    A sequence counts as 0 from the second time step after its last.
    """

    is_maximum: bool
    dtype = dtypes.FLOAT32


@dataclass(eq=False)
class QuantizedStateSum(Scalar):
    """The sum of one sequence's 8-bit quantized state."""

    dtype = dtypes.INT32


@dataclass(eq=False)
class Phase:
    """Multiply state `operand` by each gate's weights, then update states from the projections."""

    operand: int
    gate: Symbol
    weights: Scalar  # A function of direction, gate, hidden unit and reduction index.
    state_updates: tuple[tuple[int, Scalar], ...]  # A state's index and its new value.
    # Multiplied instead of state 0, as a function of it and its extrema. Only for a recurrence with one phase.
    quantized_state: Scalar | None = None


@dataclass(eq=False)
class Recurrence(Template):
    """Float32 states that are updated by `phases` at each time step.

    The axes are row, direction, batch and hidden unit. There is a row with state 0 after each time step, zero past a
    sequence's end, and then a row with each state's final value, which is zero for an empty sequence.
    """

    time: Symbol
    reduction_axis: Symbol
    is_reversed: tuple[bool, ...]  # For each direction.
    length: Scalar  # An `Index`: the number of time steps of each sequence.
    initial: tuple[Scalar, ...]
    phases: tuple[Phase, ...]

    def get_operands(self) -> Operands:
        expressions = [self.length, *self.initial]
        for phase in self.phases:
            expressions += [phase.weights, *(value for _, value in phase.state_updates)]
            expressions += [] if phase.quantized_state is None else [phase.quantized_state]
        return [(expression, None) for expression in expressions]


def make_scatter(
    x: Tensor,
    shape: Shape,
    target: Callable[[Indices], Indices],
    source: Callable[[Indices], Indices],
    value: Callable[[Indices], Scalar],
    function: str | None,
) -> Tensor:
    """Return `x` after a `Scatter` whose loops have the extents `shape`."""
    axes, loops = tensors.make_axes(x.shape), tensors.make_axes(shape)
    i = tensors.get_indices(loops)
    written, read = (tuple(map(Index, indices(i))) for indices in (target, source))
    scatter = Scatter(axes, x[tensors.get_indices(axes)], loops, written, read, value(i), function)
    return Tensor(x.dtype, x.shape, scatter)


@dataclass(eq=False)
class WhileLoop(Template):
    """Run a body, which is a separate graph with the outputs `results`, while `condition` holds.

    The body's inputs are the row-major tensors that start at `loop_state`. After each iteration, `results` overwrite
    the leading ones. The first is the iteration counter, and those from `first_scan_output` on get one row per
    iteration. The loop's own tensor has no data: it only orders readers after the loop.
    """

    condition: Scalar
    loop_state: tuple[Scalar, ...]
    results: list[Tensor]
    first_scan_output: int

    def get_operands(self) -> Operands:
        return [(expression, None) for expression in (self.condition, *self.loop_state)]
