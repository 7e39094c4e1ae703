"""Elementwise operators, reductions and signal processing."""

import numpy as np
from onnx import TensorProto

from partita_tools.benchmarks.cases.registry import (
    Case,
    add_case,
    draw_integers,
    draw_normal,
    draw_uniform,
    draw_weights,
    make_constant,
)

add_case(
    """Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf
    IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh
    ThresholdedRelu Dropout""",
    lambda s: Case(draw_normal(*s.matrix)),
)
add_case("Swish", lambda s: Case(draw_normal(*s.matrix), opset=24))
add_case("Acos Asin Atanh Log Reciprocal Sqrt Tan", lambda s: Case(draw_uniform(*s.matrix)))
add_case("Acosh", lambda s: Case(draw_uniform(*s.matrix, low=1, high=9)))
add_case(
    "Add Div Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Pow Sub Sum",
    lambda s: Case(draw_uniform(*s.matrix), draw_normal(*s.matrix)),
)
add_case("PRelu", lambda s: Case(draw_normal(*s.matrix), draw_weights(s.columns)))
add_case("Clip", lambda s: Case(draw_normal(*s.matrix), make_constant(0, np.float32), make_constant(1, np.float32)))
add_case(
    "BitwiseAnd BitwiseOr BitwiseXor Equal Mod",
    lambda s: Case(draw_integers(99, *s.matrix, dtype=np.int32), draw_integers(9, *s.matrix, dtype=np.int32) + 1),
)
add_case("BitwiseNot", lambda s: Case(draw_integers(99, *s.matrix, dtype=np.int32)))
add_case("BitShift", lambda s: Case(*(draw_integers(n, *s.matrix, dtype=np.uint32) for n in (99, 9)), direction="LEFT"))
add_case("And Or Xor", lambda s: Case(*(draw_integers(2, *s.matrix, dtype=bool, seed=n) for n in (0, 1))))
add_case("Not", lambda s: Case(draw_integers(2, *s.matrix, dtype=bool)))
add_case("Where", lambda s: Case(draw_normal(*s.matrix) > 0, draw_uniform(*s.matrix), draw_normal(*s.matrix)))
add_case("Cast", lambda s: Case(draw_normal(*s.matrix), to=TensorProto.FLOAT16))
add_case("CastLike", lambda s: Case(draw_normal(*s.matrix), make_constant(0, np.float16)))
add_case("BitCast", lambda s: Case(draw_normal(*s.matrix), to=TensorProto.INT32, opset=26))

add_case(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""",
    lambda s: Case(draw_uniform(*s.matrix, low=0.9, high=1.1), make_constant([-1])),
)
add_case("ArgMax ArgMin Hardmax LogSoftmax Softmax", lambda s: Case(draw_normal(*s.matrix), axis=-1))
add_case("CumSum", lambda s: Case(draw_uniform(*s.matrix), make_constant(1)))
add_case("CumProd", lambda s: Case(draw_uniform(*s.matrix, low=0.9, high=1.1), make_constant(1), opset=26))
add_case("TopK", lambda s: Case(draw_normal(*s.matrix), make_constant([5]), outputs=2))
add_case("Det", lambda s: Case(draw_normal(s.rows, 4, 4)))
add_case(
    "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
    lambda s: Case(draw_normal(*s.matrix), draw_integers(s.columns, s.rows)),
)

add_case("DFT", lambda s: Case(draw_normal(s.rows, 256, 1)))
add_case(
    "STFT",
    lambda s: Case(draw_normal(1, s.rows * s.columns // 2, 1), make_constant(16), draw_weights(64), make_constant(64)),
)
add_case("BlackmanWindow HammingWindow HannWindow", lambda s: Case(np.array(s.rows * s.columns)))
add_case(
    "MelWeightMatrix",
    lambda s: Case(
        *map(np.array, (s.channels, s.columns, 16000)), make_constant(0, np.float32), make_constant(8000, np.float32)
    ),
)

add_case("RandomNormal RandomUniform", lambda s: Case(shape=s.matrix, is_random=True))
add_case(
    "Bernoulli Multinomial RandomNormalLike RandomUniformLike", lambda s: Case(draw_uniform(*s.matrix), is_random=True)
)
