"""Shape rules of the elementwise operators, and of others that preserve the shape of their first input."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita.operators.inference.registry import register_rule

_SHAPE_PRESERVING = """
    Abs Acos Acosh Asin Asinh Atan Atanh BitCast BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh CumProd CumSum Elu Erf
    Exp Expm1 EyeLike Floor GeGLU Gelu HardSigmoid HardSwish Hardmax Identity IsInf IsNaN LeakyRelu Log Log1p
    LogCumSumExp LogSoftmax Mish Neg Not PRelu Reciprocal Relu Round Scatter ScatterElements ScatterND Selu Shrink
    Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt SwiGLU Swish Tan Tanh ThresholdedRelu Trilu
"""
_BROADCASTING = """
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor
"""


@register_rule(*_SHAPE_PRESERVING.split())
@register_rule("ReverseSequence", "TensorScatter", since=9)
def copy_input_shape(x: ValueInfo, *_: ValueInfo | None, **__: Any) -> Shape:
    return x.dims


@register_rule(*_BROADCASTING.split(), since=7)
def broadcast_inputs(*operands: ValueInfo, **_: Any) -> Shape:
    return shape_ops.broadcast_shapes(*(operand.dims for operand in operands))
