"""Interval analysis before each prediction: integers must fit in int32, and indices must be in bounds.

Core ML checks neither. Each integer input's range is propagated through the program, so that intermediate overflows are
detected too.
"""

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Node, Value
from partita.provider import Declined
from partita_coreml.conversion.specialization import PossiblyInvalidInput, Specialization
from partita_coreml.tensor_types import INT32_MAX, INT32_MIN, INTEGERS

Range = tuple[float, float]  # Minimum and maximum; infinite if unbounded.
_UNBOUNDED: Range = -math.inf, math.inf

_RANGE_PRESERVING_OPS = frozenset(
    {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split"}
    | {"Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth"}
    | {"Cast", "CastLike", "ReduceMax", "ReduceMin"}
)
# Their extrema occur at the bounds of their operands' ranges.
_MONOTONIC_OPS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
}


def _get_array_range(array: np.ndarray) -> Range:
    return (int(array.min()), int(array.max())) if array.size else (0, 0)


def _merge_ranges(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _infer_output_range(node: Node, ranges: list[Range | None], shape: tuple[int, ...]) -> Range:
    """Infer the range of the node's integer outputs. `shape` is the shape of its first input."""
    operand_ranges = [item for item in ranges if item]
    low, high = operand_ranges[0]
    match node.op_type:
        case name if name in _RANGE_PRESERVING_OPS:
            return low, high
        case name if name in _MONOTONIC_OPS:
            corners = list(itertools.starmap(_MONOTONIC_OPS[name], itertools.product(*operand_ranges)))
            return min(corners), max(corners)
        case "Max" | "Min":
            extremum = max if node.op_type == "Max" else min
            return extremum(item[0] for item in operand_ranges), extremum(item[1] for item in operand_ranges)
        case "Clip":
            min_range, max_range = [*ranges, None, None][1:3]
            low, high = (max(low, min_range[0]), max(high, min_range[1])) if min_range else (low, high)
            return (min(low, max_range[0]), min(high, max_range[1])) if max_range else (low, high)
        case "Concat":
            return _merge_ranges(*operand_ranges)
        case "Where":
            return _merge_ranges(*operand_ranges[1:])
        case "Trilu":
            return _merge_ranges((low, high), (0, 0))
        case "Abs" | "Div" | "Sign":
            return -max(-low, high), max(-low, high)
        case "Mod" if low > INT32_MIN:  # The builder computes abs(), which overflows for INT32_MIN.
            largest = max(map(abs, operand_ranges[1])) - 1
            return -largest, largest
        case "ReduceSum" | "CumSum":
            return min(low, 0) * math.prod(shape), max(high, 0) * math.prod(shape)
        case "ArgMax" | "ArgMin" | "TopK":
            return 0, shape[node.attributes["axis"]] - 1
    return _UNBOUNDED


class RangeChecker:
    def __init__(self, specialization: Specialization) -> None:
        self._specialization = specialization
        self._nodes = [
            node
            for node, _ in specialization.node_builders
            if any(specialization.get_info(value).dtype in INTEGERS for value in node.reads + node.outputs)
        ]
        self._static_ranges: dict[Value, Range] = {}
        for value in (value for node in self._nodes for value in node.reads):
            info = specialization.get_info(value)
            if info.dtype not in INTEGERS:
                self._static_ranges[value] = (0, 1) if info.dtype == dtypes.BOOL else _UNBOUNDED
            elif info.constant is not None:
                self._static_ranges[value] = _get_array_range(info.constant)

    def check_feeds(self, feeds: Mapping[Value, np.ndarray]) -> None:
        """Raise `Declined` for the first node that may overflow or index out of bounds."""
        ranges = dict(self._static_ranges)
        for node in self._nodes:
            for value in node.reads:
                if value not in ranges:
                    ranges[value] = self._check_int32_range(node, value, _get_array_range(feeds[value]))
            shape = tuple(map(int, self._specialization.get_info(node.reads[0]).dims))
            if node.op_type.startswith("Gather"):
                self._check_indices(node, shape, feeds, ranges[node.reads[1]])
            for value in node.outputs:
                if self._specialization.get_info(value).dtype in INTEGERS:
                    operands = [ranges[item] if item else None for item in node.inputs]
                    ranges[value] = self._check_int32_range(node, value, _infer_output_range(node, operands, shape))

    def _check_int32_range(self, node: Node, value: Value, bounds: Range) -> Range:
        low, high = bounds
        if low >= INT32_MIN and high <= INT32_MAX:
            return bounds
        if self._specialization.get_info(value).dtype == dtypes.INT32:
            return INT32_MIN, INT32_MAX
        reason = f"'{value.name}' may reach {max(bounds, key=abs)}, which does not fit in int32"
        raise Declined(reason, [node])

    def _check_indices(
        self, node: Node, shape: tuple[int, ...], feeds: Mapping[Value, np.ndarray], bounds: Range
    ) -> None:
        indices = node.reads[1]
        info = self._specialization.get_info(indices)
        if node.op_type == "GatherND":
            sizes = np.array(shape[node.attributes.get("batch_dims", 0) :][: int(info.dims[-1])])
        else:
            sizes = np.array(shape[node.attributes["axis"]])
        index_values = feeds.get(indices, info.constant)
        low, high = bounds if index_values is None else (index_values, index_values)
        if np.any(low < -sizes) or np.any(high >= sizes):
            raise PossiblyInvalidInput(f"the indices '{indices.name}' may be out of bounds", [node])
