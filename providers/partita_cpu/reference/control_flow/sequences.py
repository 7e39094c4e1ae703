"""Operators on sequences (lists of arrays) and optionals (the element, or None)."""

import itertools
from typing import Any

import numpy as np

from partita.operators.geometry import shape_ops
from partita_cpu.reference.control_flow.subgraph import Subgraph
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_at_least, to_scalar

Tensors = list[np.ndarray]


def _check_sequence(sequence: Any) -> Tensors:
    """Reject an array, which would otherwise be treated as a sequence of its rows."""
    if not isinstance(sequence, list):
        raise ValueError(f"input_sequence has type {type(sequence).__name__}; expected a sequence")
    return sequence


def _normalize_position(position: np.ndarray, length: int, allow_end: bool = False) -> int:
    index = int(to_scalar("position", position))
    if not -length <= index < length + allow_end:
        raise IndexError(f"position {index} is out of range for a sequence of length {length}")
    return index + length if index < 0 else index


def _check_same_dtype(*tensors: np.ndarray) -> None:
    if len(distinct_dtypes := {x.dtype for x in tensors}) > 1:
        raise ValueError(
            f"the tensors have dtypes {sorted(dtype.name for dtype in distinct_dtypes)}; expected one dtype"
        )


@register_kernel("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int | None = None) -> Tensors:
    return []


@register_kernel("SequenceConstruct", since=11)
def sequence_construct(*tensors: np.ndarray) -> Tensors:
    _check_same_dtype(*tensors)
    return list(tensors)


@register_kernel("SequenceLength", since=11)
def sequence_length(sequence: Tensors) -> np.ndarray:
    return np.array(len(_check_sequence(sequence)), np.int64)


@register_kernel("SequenceAt", since=11)
def sequence_at(sequence: Tensors, position: np.ndarray) -> np.ndarray:
    return sequence[_normalize_position(position, len(_check_sequence(sequence)))]


@register_kernel("SequenceInsert", since=11)
def sequence_insert(sequence: Tensors, tensor: np.ndarray, position: np.ndarray | None = None) -> Tensors:
    result = _check_sequence(sequence).copy()
    if result and result[0].dtype != tensor.dtype:
        _check_same_dtype(result[0], tensor)
    end = len(result)
    result.insert(end if position is None else _normalize_position(position, end, allow_end=True), tensor)
    return result


@register_kernel("SequenceErase", since=11)
def sequence_erase(sequence: Tensors, position: np.ndarray | None = None) -> Tensors:
    result = _check_sequence(sequence).copy()
    del result[_normalize_position(np.array(-1) if position is None else position, len(result))]
    return result


@register_kernel("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: Tensors, *, axis: int, new_axis: int) -> np.ndarray:
    if not _check_sequence(sequence):
        raise ValueError("input_sequence is empty; expected at least one tensor")
    if new_axis:
        return np.stack(sequence, shape_ops.normalize_axis(axis, sequence[0].ndim + 1))
    return np.concatenate(sequence, shape_ops.normalize_axis(axis, sequence[0].ndim))


@register_kernel("SplitToSequence", since=11)
def split_to_sequence(x: np.ndarray, split: np.ndarray | None = None, *, axis: int, keepdims: int) -> Tensors:
    axis = shape_ops.normalize_axis(axis, x.ndim)
    size, leading_slices = x.shape[axis], (slice(None),) * axis
    if split is None and not keepdims:
        slices = np.moveaxis(x, axis, 0)
        return [slices[index, ...] for index in range(size)]
    if split is None or split.ndim == 0:
        step = 1 if split is None else int(split)
        check_at_least("split", step, 1)
        boundaries = [*range(0, size, step), size]
    elif split.ndim > 1 or np.any(split < 0) or split.sum() != size:
        raise ValueError(f"split is {split.tolist()}; expected non-negative sizes that sum to {size}")
    else:
        boundaries = [0, *itertools.accumulate(split.tolist())]
    return [x[(*leading_slices, slice(*span))] for span in itertools.pairwise(boundaries)]


@register_kernel("SequenceMap", since=17)
def sequence_map(sequence: Tensors, *additional_inputs: Any, body: Subgraph, output_count: int) -> tuple[Tensors, ...]:
    """Run `body` per element. Additional sequences are zipped with the first; a tensor is passed to every call."""
    body.check_arity(1 + len(additional_inputs), output_count)
    length = len(_check_sequence(sequence))
    columns = [sequence, *(x if isinstance(x, list) else [x] * length for x in additional_inputs)]
    if any(len(column) != length for column in columns):
        raise ValueError(f"the sequences differ in length: {[len(column) for column in columns]}")
    rows = [body.run(items) for items in zip(*columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(output_count))


@register_kernel("Optional", since=15)
def optional(element: Any = None, *, type: Any = None) -> Any:
    return element


@register_kernel("OptionalHasElement", since=15)
def optional_has_element(element: Any = None) -> np.ndarray:
    return np.array(element is not None)


@register_kernel("OptionalGetElement", since=15)
def optional_get_element(element: Any) -> Any:
    if element is None:
        raise ValueError("the optional is empty; expected an element")
    return element
