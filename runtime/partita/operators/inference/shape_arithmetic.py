"""Shape arithmetic: symbolic evaluation of operators on small integer tensors."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Dim, Symbol, Undecided, guard_equal, limit_expression_size, multiply_dims
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo, get_elements
from partita.operators.geometry import shape_ops
from partita.provider import ReferenceProvider

SHAPE_QUERY_OPS = frozenset({"Shape", "Size"})

# Data movement operators, which the reference kernels can run on arrays of `Dim`. Each maps to the number of its
# leading inputs that are data; None means all.
_DATA_INPUT_COUNTS: dict[str, int | None] = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"), 1),
    **dict.fromkeys(("Slice", "Split", "Gather", "Expand", "Tile"), 1),
    "Concat": None,
}


def _check_divisor(divisor: Dim) -> None:
    if guard_equal(divisor, 0):
        raise ZeroDivisionError("integer division by zero")


def _divide_truncating(a: Dim, b: Dim) -> Dim:
    _check_divisor(b)
    return abs(a) // abs(b) * (1 if (a >= 0) == (b >= 0) else -1)


def _compute_remainder(a: Dim, b: Dim, fmod: int = 0) -> Dim:
    _check_divisor(b)
    return a - _divide_truncating(a, b) * b if fmod else a % b


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide_truncating,
    "Mod": _compute_remainder,
    "Neg": operator.neg,
    "Abs": abs,
    "Min": lambda *dims: min(dims),
    "Max": lambda *dims: max(dims),
    "Equal": guard_equal,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Not": operator.not_,
    "And": lambda a, b: bool(a) and bool(b),
    "Or": lambda a, b: bool(a) or bool(b),
    "Where": lambda condition, a, b: a if condition else b,
    "Cast": lambda dim, to, **_: bool(dim) if dtypes.from_onnx(to) == dtypes.BOOL else dim,
}
_SYMBOLIC_OPS = frozenset({*_DATA_INPUT_COUNTS, *_ELEMENTWISE, "ReduceProd", "ConstantOfShape"})
SYMBOLIC_DTYPES = (dtypes.INT64, dtypes.INT32, dtypes.BOOL)


def is_symbolic(node: Node, infos: Sequence[ValueInfo | None]) -> bool:
    """Return whether `node` can be evaluated symbolically. `infos` describes its inputs and outputs."""
    if node.domain or node.op_type not in _SYMBOLIC_OPS:
        return False
    return all(info is None or (info.is_tensor and info.dtype in SYMBOLIC_DTYPES) for info in infos)


def propagate_values(
    node: Node, inputs: Sequence[ValueInfo | None], outputs: list[ValueInfo], reference: ReferenceProvider
) -> list[ValueInfo]:
    """Return `outputs`, with `known_value` set if `node` is shape arithmetic."""
    first = inputs[0] if inputs else None
    if first is None or not all(output.is_small for output in outputs):
        return outputs
    if node.op_type in SHAPE_QUERY_OPS and not node.domain and first.shape is not None:
        if node.op_type == "Size":
            return [ValueInfo.from_dims(multiply_dims(first.shape))]
        return [ValueInfo.from_dims(first.shape[node.attributes.get("start") : node.attributes.get("end")])]
    if not is_symbolic(node, [*inputs, *outputs]):
        return outputs
    if any(info and (info.known_value is None or not info.is_small) for info in inputs):
        return outputs
    results = _evaluate_node(node, inputs, outputs[0], reference)
    pairs = zip(results, outputs, strict=True)
    return [ValueInfo.from_dims(result, output.dtype or dtypes.INT64) for result, output in pairs]


def _evaluate_node(
    node: Node, inputs: Sequence[ValueInfo | None], output: ValueInfo, reference: ReferenceProvider
) -> list[Any]:
    def to_dims(info: Any) -> np.ndarray:
        return info.known_value.astype(object)

    def to_constant(info: Any) -> np.ndarray | None:
        if info is None:
            return None
        return np.array([int(dim) for dim in get_elements(info)], info.dtype).reshape(info.shape)

    if node.op_type in _DATA_INPUT_COUNTS:
        count = _DATA_INPUT_COUNTS[node.op_type] or len(inputs)
        return reference.evaluate_node(node, [*map(to_dims, inputs[:count]), *map(to_constant, inputs[count:])])
    if node.op_type == "ConstantOfShape":
        return reference.evaluate_node(node, [to_constant(inputs[0])])
    if node.op_type == "ReduceProd":
        data = to_dims(inputs[0])
        axes = inputs[1] if len(inputs) > 1 else node.attributes.get("axes")
        axes = shape_ops.get_reduced_axes(data.ndim, axes, node.attributes.get("noop_with_empty_axes", 0))
        return [np.prod(data, tuple(axes), keepdims=True).reshape(tuple(map(int, output.dims)))]

    function = functools.partial(_ELEMENTWISE[node.op_type], **node.attributes)

    def compute_element(*operands: Dim) -> Dim:
        try:
            return limit_expression_size(function(*operands) + 0)
        except Undecided:
            return Symbol(low=None).dim

    return [np.frompyfunc(compute_element, len(inputs), 1)(*map(to_dims, inputs))]
