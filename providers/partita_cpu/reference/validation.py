"""Validation of operands and attributes, shared by the operator families."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from partita.operators.geometry import shape_ops

Option = TypeVar("Option")


def get_option(attribute: str, value: object, options: Mapping[str, Option]) -> Option:
    """Return the entry of `options` that the value of an enumerated attribute selects."""
    for name, option in options.items():
        if name == value:
            return option
    raise ValueError(f"{attribute} {value!r} is not one of {', '.join(options)}")


def to_scalar(name: str, operand: np.ndarray) -> np.ndarray:
    """Reshape a single-element operand to rank 0; exporters often emit it with rank 1."""
    if operand.size != 1:
        raise ValueError(f"{name} has shape {list(operand.shape)}; expected a single element")
    return operand.reshape(())


def check_broadcasts_to(name: str, operand: np.ndarray, shape: tuple[int, ...]) -> None:
    """Raise if broadcasting `operand` against `shape` would enlarge the result."""
    if shape_ops.broadcast_shapes(shape, operand.shape) != shape:
        raise ValueError(f"{name} has shape {list(operand.shape)}, which does not broadcast to {list(shape)}")


def reshape_per_channel(name: str, operand: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Reshape `operand`, which has one value per channel of `x`, to broadcast against `x`."""
    if operand.shape != x.shape[1:2]:
        raise ValueError(f"{name} has shape {list(operand.shape)}; expected one value per channel of {list(x.shape)}")
    return operand.reshape(operand.shape + (1,) * (x.ndim - 2))


def check_spatial_rank(x: np.ndarray) -> None:
    if x.ndim < 3:
        raise ValueError(f"the input has shape {list(x.shape)}; expected batch, channel and spatial axes")


def check_rank(name: str, operand: np.ndarray, rank: int) -> None:
    if operand.ndim != rank:
        raise ValueError(f"{name} has shape {list(operand.shape)}; expected rank {rank}")


def check_at_least(name: str, value: int, minimum: int) -> None:
    if value < minimum:
        raise ValueError(f"{name} is {value}; expected at least {minimum}")


def check_range(name: str, values: np.ndarray, low: int, high: int, error_type: type[Exception] = ValueError) -> None:
    if (is_outside := (values < low) | (values > high)).any():
        raise error_type(f"{name} contains {values[is_outside][0]}; expected values in [{low}, {high}]")


def check_shape(name: str, operand: np.ndarray, *shape: int) -> None:
    if operand.shape != shape:
        raise ValueError(f"{name} has shape {list(operand.shape)}; expected {list(shape)}")


def check_lengths(name: str, lengths: np.ndarray, batch_size: int, step_count: int, min_length: int = 0) -> None:
    """Check that `lengths` has one valid length per sequence of a batch that is padded to `step_count`."""
    check_shape(name, lengths, batch_size)
    check_range(name, lengths, min_length, step_count)
