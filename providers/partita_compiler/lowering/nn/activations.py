"""Activations, the softmax family and Dropout."""

import math
import operator
from collections.abc import Callable
from typing import Any

from partita.ir import dtypes
from partita.ir.dims import multiply_dims
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita_compiler.ir.scalars import Index, Scalar, apply_function, make_cast, make_literal, make_select
from partita_compiler.ir.tensors import Compute, Softmax, Tensor, compute_tensor, reduce_tensor, reshape_tensor
from partita_compiler.lowering.common import fill_tensor, map_elements
from partita_compiler.lowering.math import elementwise
from partita_compiler.lowering.math.elementwise import compute_expm1, log1p, maximum, minimum, register_elementwise
from partita_compiler.lowering.math.reductions import find_extremum_index
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.validation import check_shape


@register_elementwise("Relu", since=6)
def relu(x: Scalar) -> Scalar:
    return maximum(x, 0)


@register_elementwise("PRelu", since=7)
def prelu(x: Scalar, slope: Scalar | float) -> Scalar:
    return make_select(x < 0, x * slope, x)


@register_elementwise("LeakyRelu", since=6)
def leaky_relu(x: Scalar, *, alpha: float) -> Scalar:
    return prelu(x, alpha)


@register_elementwise("ThresholdedRelu", since=10)
def thresholded_relu(x: Scalar, *, alpha: float) -> Scalar:
    return make_select(x > alpha, x, 0)


@register_elementwise("Sigmoid", since=6)
def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + apply_function("exp", -x))


@register_elementwise("Swish")
def swish(x: Scalar, *, alpha: float) -> Scalar:
    return x * sigmoid(x * alpha)


@register_elementwise("HardSigmoid", since=6)
def hard_sigmoid(x: Scalar, *, alpha: float, beta: float) -> Scalar:
    return maximum(minimum(x * alpha + beta, 1), 0)


@register_elementwise("HardSwish")
def hard_swish(x: Scalar) -> Scalar:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@register_elementwise("Elu", since=6)
def elu(x: Scalar, *, alpha: float) -> Scalar:
    return make_select(x < 0, compute_expm1(x) * alpha, x)


@register_elementwise("Selu", since=6)
def selu(x: Scalar, *, alpha: float, gamma: float) -> Scalar:
    return elu(x, alpha=alpha) * gamma


@register_elementwise("Celu", predicate=lambda node: node.attributes["alpha"] > 0, limits="positive alpha")
def celu(x: Scalar, *, alpha: float) -> Scalar:
    return make_select(x < 0, compute_expm1(x / alpha) * alpha, x)


@register_elementwise("Softplus")
def softplus(x: Scalar) -> Scalar:
    return maximum(x, 0) + log1p(apply_function("exp", -apply_function("abs", x)))


@register_elementwise("Softsign")
def softsign(x: Scalar) -> Scalar:
    return x / (1 + apply_function("abs", x))


@register_elementwise("Mish")
def mish(x: Scalar) -> Scalar:
    return x * apply_function("tanh", softplus(x))


_GELU_TRAITS: dict[str, Any] = {
    "predicate": lambda node: node.attributes["approximate"] in ("none", "tanh"),
    "limits": "approximate is none or tanh",
}


@register_elementwise("Gelu", since=20, **_GELU_TRAITS)
def gelu(x: Scalar, *, approximate: str) -> Scalar:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 equals sigmoid(2u), which stays accurate for large negative u.
        return x / (1 + apply_function("exp", (x + x * x * x * 0.044715) * -math.sqrt(8 / math.pi)))
    return x * 0.5 * (1 + apply_function("erf", x * math.sqrt(0.5)))


def _compute_accurate_gelu(x: Scalar, *, approximate: str) -> Scalar:
    """Compute Gelu without the float32 cancellation in 1 + erf for large negative `x`, which a gate can amplify."""
    result = gelu(x, approximate=approximate)
    if approximate == "tanh" or x.dtype != dtypes.FLOAT32:
        return result
    # The normal tail is the density divided by the continued fraction z + 1 / (z + 2 / (z + ...)).
    z = minimum(-x, 15)
    numerator = z
    denominator: Scalar = make_literal(1, x.dtype)
    for term in range(8, 0, -1):
        numerator, denominator = z * numerator + denominator * term, numerator
    tail = apply_function("exp", z * z * -0.5) * (denominator / numerator) / math.sqrt(2 * math.pi)
    return make_select(x < -3, x * tail, result)


def _create_gated_lowering(activation: elementwise.ScalarFunction) -> Callable[..., Tensor]:
    def lower_node(out: ValueInfo, gate: Tensor, linear: Tensor, **attributes: Any) -> Tensor:
        check_shape("the gate", gate, *linear.shape)
        return compute_tensor(out.dims, lambda i: activation(gate[i], **attributes) * linear[i])

    return lower_node


lowering("SwiGLU", since=28)(_create_gated_lowering(swish))
lowering("GeGLU", since=29, **_GELU_TRAITS)(_create_gated_lowering(_compute_accurate_gelu))


@register_elementwise("Shrink", unsupported_dtypes=dtypes.INTEGERS)
def shrink(x: Scalar, *, bias: float, lambd: float) -> Scalar:
    return make_select(x < -lambd, x + bias, make_select(x > lambd, x - bias, 0))


def _subtract_maximum(x: Tensor, axis: int) -> Tensor:
    return map_elements(operator.sub, x, reduce_tensor("max", x, [axis]))


def _compute_softmax(x: Tensor, axis: int) -> Tensor:
    exponentials = map_elements("exp", _subtract_maximum(x, axis))
    inverse_sums = map_elements(lambda s: 1 / s, reduce_tensor("add", exponentials, [axis]))
    result = map_elements(operator.mul, exponentials, inverse_sums)
    assert isinstance(result.source, Compute)
    result.source = Softmax(result.source.axes, result.source.body, x, axis)
    return result


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = _subtract_maximum(x, axis)
    # Exclude one maximum's term of 1 from the sum, where it would absorb a tiny remainder.
    other_terms = map_elements(
        lambda value: make_select(apply_function("eq", value, 0), 0, apply_function("exp", value)), shifted
    )
    is_maximum = map_elements(lambda value: make_cast(apply_function("eq", value, 0), x.dtype), shifted)
    sums = (reduce_tensor("add", terms, [axis]) for terms in (other_terms, is_maximum))
    log_sums = map_elements(lambda remainder, tie_count: log1p(remainder + (tie_count - 1)), *sums)
    return map_elements(operator.sub, shifted, log_sums)


def _compute_hardmax(x: Tensor, axis: int) -> Tensor:
    argmax = find_extremum_index("max", x, axis, select_last=False)
    return compute_tensor(x.shape, lambda i: apply_function("eq", Index(i[axis]), argmax.load_broadcast(i, x.shape)))


def _register_along_axis(op_type: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @lowering(op_type, since=13)
    def lower_single_axis(out: ValueInfo, x: Tensor, *, axis: int) -> Tensor:
        return function(x, shape_ops.normalize_axis(axis, x.rank))

    @lowering(op_type)
    def lower_trailing_axes(out: ValueInfo, x: Tensor, *, axis: int) -> Tensor:
        axis = shape_ops.normalize_axis(axis, x.rank)
        return function(reshape_tensor(x, (*x.shape[:axis], multiply_dims(x.shape[axis:]))), axis)


_register_along_axis("Softmax", _compute_softmax)
_register_along_axis("LogSoftmax", log_softmax)
_register_along_axis("Hardmax", _compute_hardmax)


def _is_inference_mode(node: Node) -> bool:
    training_mode = node.inputs[2] if len(node.inputs) > 2 else None
    if training_mode is None:
        return True
    return training_mode.constant is not None and training_mode.constant.ravel().tolist() == [False]


@lowering("Dropout", since=7, is_data_movement=True, predicate=_is_inference_mode, limits="inference")
def dropout(out: ValueInfo, x: Tensor, *_: Tensor | None, **__: Any) -> list[Tensor]:
    return [x, fill_tensor(out, 1)]
