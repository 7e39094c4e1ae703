"""If, Loop and Scan."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.operators.geometry import shape_ops
from partita_cpu.reference.control_flow.subgraph import Subgraph
from partita_cpu.reference.precision import create_zero
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_lengths, to_scalar


@register_kernel("If")
def if_(condition: np.ndarray, *, then_branch: Subgraph, else_branch: Subgraph, output_count: int) -> tuple[Any, ...]:
    branch = then_branch if to_scalar("cond", condition) else else_branch
    branch.check_arity(0, output_count)
    return tuple(branch.run(()))


@register_kernel("Loop")
def loop(
    trip_count: np.ndarray | None = None,
    condition: np.ndarray | None = None,
    *initial_state: Any,
    body: Subgraph,
    output_count: int,
) -> tuple[Any, ...]:
    """Run Loop. As in onnxruntime, the body's condition applies even if the node has no `cond` input."""
    state_count = len(initial_state)
    body.check_arity(2 + state_count, 1 + max(state_count, output_count))
    iterations = itertools.count() if trip_count is None else range(int(to_scalar("M", trip_count)))
    counter_shape, condition_shape = (value.shape for value in body.graph.inputs[:2])
    counter_rank = len(counter_shape or ())
    true = np.array(True, ndmin=len(condition_shape or ()))

    state: Sequence[Any] = initial_state
    rows = []
    run_body, first_scan_output = body.run, 1 + state_count
    if condition is None or to_scalar("cond", condition):
        for iteration in iterations:
            results = run_body((np.array(iteration, dtypes.INT64, ndmin=counter_rank), true, *state))
            state = results[1:first_scan_output]
            rows.append(results[first_scan_output:])
            if not to_scalar("the body's condition", results[0]):
                break
    return *state, *_stack_scan_outputs(rows, body, first_scan_output)


@register_kernel("Scan", since=9)
def scan(
    *inputs: np.ndarray,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> tuple[np.ndarray, ...]:
    state_count = _count_states(inputs, num_scan_inputs)
    body.check_arity(len(inputs), state_count)
    axes = _get_values_or_zeros("scan_input_axes", scan_input_axes, num_scan_inputs)
    steps = _get_slice_steps("scan_input_directions", scan_input_directions, num_scan_inputs)
    scan_inputs = [
        np.moveaxis(x, shape_ops.normalize_axis(axis, x.ndim), 0)[::step]
        for x, axis, step in zip(inputs[state_count:], axes, steps, strict=True)
    ]
    lengths = [len(x) for x in scan_inputs]
    if len(set(lengths)) > 1:
        raise ValueError(f"the scan inputs differ in length: {lengths}")

    state: Sequence[np.ndarray] = inputs[:state_count]
    rows = []
    for iteration in range(lengths[0]):
        results = body.run([*state, *[x[iteration, ...] for x in scan_inputs]])
        state = results[:state_count]
        rows.append(results[state_count:])

    scan_outputs = _stack_scan_outputs(rows, body, state_count)
    axes = _get_values_or_zeros("scan_output_axes", scan_output_axes, len(scan_outputs))
    steps = _get_slice_steps("scan_output_directions", scan_output_directions, len(scan_outputs))
    return *state, *(
        np.moveaxis(y[::step], 0, shape_ops.normalize_axis(axis, y.ndim))
        for y, axis, step in zip(scan_outputs, axes, steps, strict=True)
    )


@register_kernel("Scan", since=8)
def scan_with_batch_axis(
    sequence_lens: np.ndarray | None,
    *inputs: np.ndarray,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
) -> tuple[np.ndarray, ...]:
    """Run opset 8's Scan, whose values have a leading batch axis. Outputs are zero beyond a sequence's length."""
    state_count = _count_states(inputs, num_scan_inputs)
    extents = {x.shape[:2] for x in inputs[state_count:]}
    if len(extents) != 1 or inputs[-1].ndim < 2 or len({x.shape[:1] for x in inputs}) != 1:
        shapes = [list(x.shape) for x in inputs]
        raise ValueError(f"the inputs have shapes {shapes}; expected one batch size, and one length for scan inputs")
    [(batch_size, max_length)] = extents
    lengths = np.full(batch_size, max_length) if sequence_lens is None else sequence_lens
    check_lengths("sequence_lens", lengths, batch_size, max_length)

    rows = [
        scan(
            *(x[row, ...] for x in inputs[:state_count]),
            *(x[row, :length] for x in inputs[state_count:]),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        for row, length in enumerate(lengths)
    ]
    outputs = [_stack_iterations([row[i] for row in rows]) if rows else inputs[i] for i in range(state_count)]
    for output_index in range(state_count, len(body.graph.outputs)):
        arrays = [row[output_index] for row in rows]
        sample = max(arrays, key=len) if arrays else _create_empty_scan_output(body, output_index)
        padded = np.full((batch_size, max_length, *sample.shape[1:]), create_zero(sample.dtype), sample.dtype)
        for target, array in zip(padded, arrays, strict=True):
            if len(array):
                target[: len(array)] = array
        outputs.append(padded)
    return tuple(outputs)


def _count_states(inputs: Sequence[np.ndarray], num_scan_inputs: int) -> int:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ValueError(f"num_scan_inputs is {num_scan_inputs}; expected a value in [1, {len(inputs)}]")
    return len(inputs) - num_scan_inputs


def _get_values_or_zeros(name: str, values: Sequence[int] | None, count: int) -> Sequence[int]:
    if values and len(values) != count:
        raise ValueError(f"{name} has {len(values)} values; expected {count}")
    return values or [0] * count


def _get_slice_steps(name: str, directions: Sequence[int] | None, count: int) -> list[int]:
    if not set(directions or ()) <= {0, 1}:
        raise ValueError(f"{name} is {directions}; expected only 0 and 1")
    return [-1 if is_reverse else 1 for is_reverse in _get_values_or_zeros(name, directions, count)]


def _stack_scan_outputs(rows: list[Sequence[np.ndarray]], body: Subgraph, first: int) -> list[np.ndarray]:
    """Stack the scan outputs of all iterations. They are the body's outputs from index `first`."""
    if not rows:
        return [_create_empty_scan_output(body, output_index) for output_index in range(first, len(body.graph.outputs))]
    return [_stack_iterations(column) for column in zip(*rows, strict=True)]


def _stack_iterations(arrays: Sequence[np.ndarray]) -> np.ndarray:
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"a scan output changes shape between iterations: {sorted(shapes)[:2]}")
    return np.stack(arrays)


def _create_empty_scan_output(body: Subgraph, output_index: int) -> np.ndarray:
    """Create the scan output of zero iterations. A size that is neither inferred nor declared is 0."""
    inferred, declared = body.graph.outputs[output_index], body.graph.declared_outputs[output_index]
    if inferred.dtype is None and declared.dtype is None:
        raise ValueError(f"no iteration ran, and the dtype of the body's output '{inferred.name}' is unknown")
    shape = declared.shape if inferred.shape is None else inferred.shape
    sizes = [dim if isinstance(dim, int) else 0 for dim in shape or ()]
    return np.empty((0, *sizes), declared.dtype if inferred.dtype is None else inferred.dtype)
