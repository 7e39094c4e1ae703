"""Activations and the softmax family."""

from collections.abc import Callable

import numpy as np

from partita.operators.geometry import shape_ops
from partita_coreml.builders.elementwise import create_unary
from partita_coreml.builders.interface import builder, require_attribute_in
from partita_coreml.mil import Mil, Var

_GELU_MODES = {"none": "EXACT", "tanh": "TANH_APPROXIMATION"}

for _op_type, _since in (("Relu", 6), ("Sigmoid", 6), ("Softplus", 1), ("Softsign", 1)):
    builder(_op_type, since=_since)(create_unary(_op_type.lower()))


@builder("LeakyRelu", since=6)
def leaky_relu(mil: Mil, x: Var, *, alpha: float) -> Var:
    return mil.leaky_relu(x, alpha=alpha)


@builder("PRelu", since=7)
def prelu(mil: Mil, x: Var, slope: Var) -> Var:
    return mil.select(mil.less(x, 0), mil.mul(x, slope), x)


@builder("ThresholdedRelu", since=10)
def thresholded_relu(mil: Mil, x: Var, *, alpha: float) -> Var:
    return mil.select(mil.greater(x, alpha), x, 0)  # MIL's thresholded_relu returns x at x == alpha.


@builder("Elu", since=6)
def elu(mil: Mil, x: Var, *, alpha: float) -> Var:
    return mil.elu(x, alpha=alpha)


@builder("Selu", since=6)
def selu(mil: Mil, x: Var, *, alpha: float, gamma: float) -> Var:
    return mil.mul(mil.elu(x, alpha=alpha), gamma)


@builder("Celu", since=12, check=lambda node: None if node.attributes["alpha"] else "alpha is 0")
def celu(mil: Mil, x: Var, *, alpha: float) -> Var:
    negative_part = mil.mul(mil.sub(mil.exp(mil.real_div(mil.minimum(x, 0), alpha)), 1), alpha)
    return mil.add(mil.relu(x), negative_part)


@builder("HardSigmoid", since=6)
def hard_sigmoid(mil: Mil, x: Var, *, alpha: float, beta: float) -> Var:
    return mil.sigmoid_hard(x, alpha=alpha, beta=beta)


@builder("HardSwish", since=14)
def hard_swish(mil: Mil, x: Var) -> Var:
    return mil.mul(x, mil.sigmoid_hard(x, alpha=1 / 6, beta=0.5))


@builder("Swish", since=24)
def swish(mil: Mil, x: Var, *, alpha: float) -> Var:
    return mil.mul(x, mil.sigmoid(x if alpha == 1 else mil.mul(x, alpha)))


@builder("Mish", since=18)
def mish(mil: Mil, x: Var) -> Var:
    return mil.mul(x, mil.tanh(mil.softplus(x)))


@builder("Gelu", since=20, check=require_attribute_in("approximate", *_GELU_MODES))
def gelu(mil: Mil, x: Var, *, approximate: str) -> Var:
    return mil.gelu(x, mode=_GELU_MODES[approximate])


@builder("SwiGLU", since=28)
def swiglu(mil: Mil, gate: Var, linear: Var, *, alpha: float) -> Var:
    return mil.mul(swish(mil, gate, alpha=alpha), linear)


@builder("GeGLU", since=29, check=require_attribute_in("approximate", *_GELU_MODES))
def geglu(mil: Mil, gate: Var, linear: Var, *, approximate: str) -> Var:
    return mil.mul(gelu(mil, gate, approximate=approximate), linear)


@builder("Shrink", since=9)
def shrink(mil: Mil, x: Var, *, bias: float, lambd: float) -> Var:
    above = mil.select(mil.greater(x, lambd), mil.sub(x, bias), 0)
    return mil.select(mil.less(x, -lambd), mil.add(x, bias), above)


@builder("Softmax", since=13)
def softmax(mil: Mil, x: Var, *, axis: int) -> Var:
    return mil.softmax(x, axis=shape_ops.normalize_axis(axis, x.rank))


@builder("LogSoftmax", since=13)
def log_softmax(mil: Mil, x: Var, *, axis: int) -> Var:
    reduction_arguments = {"axes": [shape_ops.normalize_axis(axis, x.rank)], "keep_dims": True}
    shifted = mil.sub(x, mil.reduce_max(x, **reduction_arguments))
    # Exclude one maximum's term of 1 from the sum, where it would absorb a tiny remainder.
    is_maximum = mil.equal(shifted, 0)
    tie_count = mil.sub(mil.reduce_sum(mil.cast(is_maximum, mil.get_dtype(x)), **reduction_arguments), 1)
    remainder = mil.add(mil.reduce_sum(mil.select(is_maximum, 0, mil.exp(shifted)), **reduction_arguments), tie_count)
    return mil.sub(shifted, _compute_log1p(mil, remainder))


def _compute_log1p(mil: Mil, x: Var) -> Var:
    """Compute log(1 + x) for x >= 0, which MIL lacks. The second term corrects the rounding error of 1 + x."""
    rounded_sum = mil.add(x, 1)
    return mil.add(mil.log(rounded_sum), mil.real_div(mil.sub(x, mil.sub(rounded_sum, 1)), rounded_sum))


@builder("Hardmax", since=13)
def hardmax(mil: Mil, x: Var, *, axis: int) -> Var:
    axis = shape_ops.normalize_axis(axis, x.rank)
    indices = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.rank - axis - 1))
    return mil.equal(mil.reduce_argmax(x, axis=axis, keep_dims=True), indices)


def _collapse_trailing_axes(along_axis: Callable[..., Var]) -> Callable[..., Var]:
    """Adapt `along_axis` to opsets before 13, which flatten the axes from `axis` onward into one."""

    def build_node(mil: Mil, x: Var, *, axis: int) -> Var:
        axis = shape_ops.normalize_axis(axis, x.rank)
        rows = x if axis == x.rank - 1 else mil.reshape(x, shape_ops.flatten_shape(x.shape, axis))
        return along_axis(mil, rows, axis=-1)

    return build_node


builder("Softmax")(_collapse_trailing_axes(softmax))
builder("LogSoftmax")(_collapse_trailing_axes(log_softmax))
builder("Hardmax")(_collapse_trailing_axes(hardmax))
