"""Float16 models: GEMMs read float16, and everything else is float32."""

import numpy as np
import pytest

from tests.support.cuda.sessions import assert_all_on_gpu, assert_matches_numpy
from tests.support.models import parse_model
from tests.support.nodes import make_normal

# The GEMM's results and their squares exceed 65504.
NORMALIZED_GEMM = """(float16{shape} x) => (float16{shape} y) <int64[1] axes = {{1}}> {{
    positive = Relu(x)  p = {op_type}(positive, w)
    square = Mul(p, p)  mean = ReduceMean(square, axes)  root = Sqrt(mean)  y = Div(p, root)
}}"""
CASES = pytest.mark.parametrize(
    ("op_type", "shape", "weight_shape"),
    [("MatMul", [40, 32], (32, 32)), ("Conv", [1, 16, 5, 5], (16, 16, 1, 1))],
)


def run_normalized_gemm(op_type, shape, weight_shape):
    weight = (300 * make_normal(*weight_shape)).astype(np.float16)
    model = parse_model(NORMALIZED_GEMM.format(op_type=op_type, shape=shape), w=weight)
    feeds = {"x": (300 * make_normal(*shape)).astype(np.float16)}
    session = assert_matches_numpy(model, [feeds], 2e-3)
    assert_all_on_gpu(session)
    return session.run(None, feeds)[0]


@CASES
def test_intermediates_do_not_overflow(gpu, gemm_backend, op_type, shape, weight_shape):
    y = run_normalized_gemm(op_type, shape, weight_shape)
    np.testing.assert_allclose((y.astype(float) ** 2).mean(1), 1, 2e-3)


@CASES
@pytest.mark.parametrize("gemm_backend", ["libraries"], indirect=True)
def test_libraries_receive_float16_operands(emulator, gemm_backend, op_type, shape, weight_shape):
    run_normalized_gemm(op_type, shape, weight_shape)
    assert {problem.dtype.name for gpu in emulator() for problem in gpu.problems} == {"float16"}
