"""GEMM and direct convolution, with sizes on both sides of every tile and block boundary."""

import itertools
import math

import numpy as np
import pytest

from partita.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from partita_compiler.ir.buffers import OutputBuffer
from partita_cpu.codegen import jit
from partita_cpu.kernels.base import KernelContext
from partita_cpu.kernels.gemm import planning
from partita_cpu.kernels.microkernels import packing
from tests.support.cpu.compiled import assert_matches_numpy, create_compiled_session
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal

# Tiles have 6 or 8 rows, and blocks 32 tiles. Panels are 4 to 64 wide. K blocks have 768 elements.
ROWS = (*range(10), 12, 13, 17, 191, 192, 193, 256, 257, 530)
COLUMNS = (0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 129)
K_SIZES = (0, 1, 2, 7, 767, 768, 769, 1537)


def test_matmul_of_two_inputs(lanes):
    g = GraphBuilder()
    model = g.build_model(g.MatMul(g.add_input("a", ["m", "k"]), g.add_input("b", ["k", "n"])))
    sizes = [*itertools.product(ROWS, [5], COLUMNS), *itertools.product((1, 7, 257), K_SIZES, (1, 65))]
    series = ({"a": make_normal(m, k) / 8, "b": make_normal(k, n, seed=1)} for m, k, n in sizes)
    assert_matches_numpy(model, series, lanes)


def test_packed_weights_with_bias_activation_and_residual(lanes):
    g, results = GraphBuilder(), []
    x, row = g.add_input("x", ["m", 769]), g.add_input("row", ["m", 1])
    for columns, k_size in zip(COLUMNS[1:], itertools.cycle((769, 3, 768, 20, 1)), strict=False):
        part = g.Slice(x, [0], [k_size], [1])
        matmul = g.MatMul(part, g.add_weight(k_size, columns, scale=k_size**-0.5))
        results.append(g.Add(g.Relu(g.Add(matmul, g.add_weight(columns))), row))
    series = ({"x": make_normal(m, 769), "row": make_normal(m, 1)} for m in ROWS)
    assert_matches_numpy(g.build_model(*results), series, lanes)


@pytest.mark.parametrize("narrow_dtype", [BFLOAT16, FLOAT16])
def test_weights_exact_in_16_bits(narrow_dtype, lanes):
    g = GraphBuilder()
    x = g.add_input("x", ["m", 769])
    weights = [(make_normal(769, n) / 28).astype(narrow_dtype).astype(FLOAT32) for n in (3, 17, 48, 129)]
    series = ({"x": make_normal(m, 769)} for m in (*range(1, 10), 200))
    assert_matches_numpy(g.build_model(*(g.MatMul(x, w) for w in weights)), series, lanes)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("narrow_dtype", [BFLOAT16, FLOAT16])
def test_one_inexact_value_prevents_narrowing(narrow_dtype, order):
    matrix = make_normal(1, 700, 900).astype(narrow_dtype).astype(FLOAT32, order=order)
    for dtype in (narrow_dtype, FLOAT32):
        packed = packing.pack_panels_losslessly(matrix, 64, [BFLOAT16, FLOAT16])
        assert packed.dtype == dtype
        unpacked = packed.swapaxes(1, 2).reshape(1, 700, -1).astype(FLOAT32)
        assert np.array_equal(unpacked, np.pad(matrix, [(0, 0), (0, 0), (0, 60)]))
        matrix[0, -1, -1] = 1 + 2**-20


@pytest.mark.parametrize("rows", [1, "m"])
def test_float16_weights_are_prepacked(rows, monkeypatch):
    monkeypatch.delattr(planning, "_pack_at_run_time")
    g = GraphBuilder()
    y = g.MatMul(g.add_input("x", [rows, 40], FLOAT16), make_normal(40, 70).astype(FLOAT16))
    assert_matches_numpy(g.build_model(y), [{"x": make_normal(1, 40).astype(FLOAT16)}], tolerance=2e-3)


def test_batched_and_transposed_operands(lanes):
    g = GraphBuilder()
    a, b = g.add_input("a", ["p", 1, "k", "m"]), g.add_input("b", [3, "n", "k"])
    left, right = g.Transpose(a, perm=[0, 1, 3, 2]), g.Transpose(b, perm=[0, 2, 1])
    model = g.build_model(g.Transpose(g.MatMul(left, right), perm=[3, 0, 2, 1]))
    sizes = [(2, 9, 4, 17), (1, 1, 30, 1), (3, 70, 65, 66)]
    series = ({"a": make_normal(p, 1, k, m), "b": make_normal(3, n, k)} for p, m, k, n in sizes)
    assert_matches_numpy(model, series, lanes)


@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm(trans_a, trans_b):
    g = GraphBuilder()
    weight = g.add_weight(*(21, 35)[:: -1 if trans_b else 1])
    x = g.add_input("x", [None, None])
    model = g.build_model(g.Gemm(x, weight, g.add_weight(35), alpha=0.5, beta=2.0, transA=trans_a, transB=trans_b))
    assert_matches_numpy(model, ({"x": make_normal(*(m, 21)[:: -1 if trans_a else 1])} for m in (1, 19)))


# Input channels, filters, taps, and other attributes.
CONVOLUTIONS = {
    "pointwise": (17, 33, [1, 1], {}),
    "strided pointwise": (16, 65, [1, 1], {"strides": [2, 2]}),
    "padded": (9, 20, [3, 3], {"pads": [1, 1, 1, 1]}),
    "stem": (3, 16, [7, 7], {"pads": [3, 3, 3, 3], "strides": [2, 2]}),
    "asymmetric": (8, 5, [2, 3], {"pads": [0, 4, 3, 0], "strides": [3, 1], "dilations": [2, 3]}),
    "same": (8, 7, [4, 3], {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
    "grouped": (24, 15, [3, 3], {"group": 3, "pads": [1, 0, 1, 2]}),
    "depthwise": (19, 19, [3, 3], {"group": 19, "pads": [1, 1, 1, 1], "strides": [1, 2]}),
    "multiplied depthwise": (5, 10, [3, 3], {"group": 5, "pads": [1, 1, 1, 1]}),
    "one filter": (12, 1, [3, 3], {"pads": [1, 1, 1, 1]}),
    "one filter per group": (16, 2, [3, 3], {"group": 2, "pads": [1, 1, 1, 1]}),
    "several K blocks": (100, 9, [3, 3], {"pads": [1, 1, 1, 1]}),
    "long segments": (770, 6, [3], {"pads": [2, 2]}),
    "many segments": (8, 4, [17, 17], {"pads": [8, 8, 8, 8]}),
    "1-D": (10, 18, [5], {"pads": [2, 1], "dilations": [2], "strides": [2]}),
    "3-D": (8, 9, [2, 3, 2], {"pads": [1, 1, 0, 0, 1, 1], "strides": [1, 2, 1]}),
}
TRANSPOSED = {
    "doubling": (8, 17, [2, 2], {"strides": [2, 2]}),
    "overlapping": (9, 5, [4, 3], {"strides": [2, 2], "pads": [1, 0, 1, 1], "output_padding": [1, 0]}),
    "with gaps": (3, 4, [2], {"strides": [5]}),
    "grouped and dilated": (6, 4, [3], {"group": 2, "dilations": [2], "strides": [3]}),
    "3-D": (4, 3, [2, 3, 2], {"strides": [2, 1, 2]}),
}


def check_convolution(op_type, case, lanes, is_constant=True):
    (channels, filters, taps, attributes), g = case, GraphBuilder()
    group, rank = attributes.get("group", 1), len(taps)
    first, second = (filters, channels) if op_type == "Conv" else (channels, filters)
    w = make_normal(first, second // group, *taps) / math.sqrt(channels * math.prod(taps))
    x = g.add_input("x", [None, channels, *[None] * rank])
    y = g.add_node(op_type, x, w if is_constant else g.add_input("w", w.shape), g.add_weight(filters), **attributes)
    sizes = [(2, 9, 11, 4), (1, 7, 7, 7), (3, 18, 15, 2), (0, 9, 9, 9)]
    images = (make_normal(batch, channels, *space[:rank]) for batch, *space in sizes)
    series = ({"x": image} | ({} if is_constant else {"w": w}) for image in images)
    assert_matches_numpy(g.build_model(g.Relu(y)), series, lanes)


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(case, lanes):
    check_convolution("Conv", CONVOLUTIONS[case], lanes)


@pytest.mark.parametrize("case", ["padded", "stem", "grouped", "depthwise"])
def test_convolution_with_filter_input(case):
    check_convolution("Conv", CONVOLUTIONS[case], lanes=0, is_constant=False)


@pytest.mark.parametrize("case", TRANSPOSED)
def test_transposed_convolution(case, lanes):
    check_convolution("ConvTranspose", TRANSPOSED[case], lanes)


@pytest.mark.parametrize(
    ("rows", "k_size", "columns"), [(1, 576, 1536), (16, 384, 384), (128, 1536, 384), (49, 512, 2048), (3136, 64, 64)]
)
def test_task_count_covers_sixteen_threads(rows, k_size, columns, monkeypatch):
    """The kernel is patched to output its task count instead of the result."""

    def report_tasks(context, count):
        output = next(p for b, p in context.scope.pointers.items() if isinstance(b, OutputBuffer))
        output[0] = count.to(FLOAT32)
        context.builder.emit_return(0)

    load = jit.get_object_file
    g = GraphBuilder()
    model = g.build_model(g.MatMul(g.add_input("x", ["m", k_size]), g.add_weight(k_size, columns)))
    session = create_compiled_session(model, threads=16)
    monkeypatch.setattr(KernelContext, "declare_tasks", report_tasks)
    monkeypatch.setattr(jit, "get_object_file", lambda text, *rest: load(f"counting {text}", *rest))
    assert session.run(None, {"x": make_normal(rows, k_size)})[0][0, 0] >= 16
