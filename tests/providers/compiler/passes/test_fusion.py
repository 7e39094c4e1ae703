"""Fusion decisions, and the limits on kernel size."""

from collections import Counter

import numpy as np
import pytest

from partita_compiler.ir import scalars
from partita_compiler.ir.kernel_ops import AttentionOp, LoopNest, MatmulOp
from tests.support.cpu.compiled import assert_matches_numpy, create_compiled_session
from tests.support.graphs import GraphBuilder
from tests.support.models import parse_model
from tests.support.nodes import make_normal
from tests.support.tiny_models import TINY_MODELS

# With two layers. Biases, activations and residuals need no op of their own, and a normalization needs one.
# The decoder's other loop nests compute its mask, its rotary tables and its key-value caches.
OP_COUNTS = {
    "bert": {MatmulOp: 12, AttentionOp: 2, LoopNest: 7},
    "resnet": {MatmulOp: 16, AttentionOp: 0, LoopNest: 3},
    "whisper_encoder": {MatmulOp: 14, AttentionOp: 2, LoopNest: 7},
    "llama_step": {MatmulOp: 15, AttentionOp: 2, LoopNest: 17},
}


@pytest.mark.parametrize("name", TINY_MODELS)
def test_tiny_model_is_one_region_with_bounded_op_counts(programs, name):
    model, feeds = TINY_MODELS[name]()
    session = create_compiled_session(model)
    session.run(None, feeds())
    placements = {(record.tier, record.region) for record in session.placement() if record.provider}
    assert placements == {("compiled", 0)}
    [program] = programs
    counts, bounds = Counter(map(type, program.ops)), OP_COUNTS[name]
    assert counts[AttentionOp] == bounds[AttentionOp]
    assert counts[MatmulOp] <= bounds[MatmulOp] and counts[LoopNest] <= bounds[LoopNest]


def test_attention_weights_are_stored_if_they_are_an_output(programs):
    g = GraphBuilder()
    x = g.add_input("x", ["n", 8])
    weights = g.Softmax(g.MatMul(x, g.Transpose(x)))
    assert_matches_numpy(g.build_model(g.MatMul(weights, x), weights), [{"x": make_normal(9, 8)}], threads=[1])
    assert {type(op) for op in programs[0].ops} == {MatmulOp, LoopNest, AttentionOp}


def test_nested_softmax_does_not_match_attention():
    g = GraphBuilder()
    x = g.add_input("x", ["n", 8])
    weights = g.Softmax(g.Softmax(g.MatMul(x, g.Transpose(x))))
    assert_matches_numpy(g.build_model(g.MatMul(weights, x)), [{"x": make_normal(9, 8)}], threads=[1])


CHAIN_OPS = {
    "plain": lambda g, x: g.Tanh(x),
    "deep expression": lambda g, x: g.Mish(x),
    "many operands": lambda g, x: g.Mean(x, *np.linspace(0, 1, 31).tolist()),
    "used twice": lambda g, x: g.Add(g.Mul(x, 0.5), g.Tanh(x)),
    "view": lambda g, x: g.Transpose(x),
    "shuffle": lambda g, x: g.Reshape(g.Transpose(x), [6, 10]),
    "shuffle and map": lambda g, x: g.Reshape(g.Transpose(g.Sin(x)), [6, 10]),
    "shift": lambda g, x: g.Pad(x, [1, 1, -1, -1], 0.5),
    "roll": lambda g, x: g.Concat(*g.Split(x, [1, 5], outputs=2)[::-1], axis=0),
    "gather": lambda g, x: g.Gather(x, [3, 0, 5, 1, 2, 4]),
    "softmax": lambda g, x: g.Softmax(x),
}


@pytest.mark.parametrize("chain_op", CHAIN_OPS)
@pytest.mark.parametrize("length", [70, pytest.param(1200, marks=pytest.mark.full)])
def test_long_chains_compile(chain_op, length):
    g = GraphBuilder()
    x = g.MatMul(g.add_input("x", [6, 4]), g.add_weight(4, 10))
    for _ in range(length):
        x = CHAIN_OPS[chain_op](g, x)
    assert_matches_numpy(g.build_model(x), [{"x": make_normal(6, 4)}], threads=[1])


def test_concat_of_600_inputs_compiles():
    g = GraphBuilder()
    feeds = {f"x{n}": make_normal(2, 1 + n % 3, seed=n) for n in range(600)}
    concatenated = g.Concat(*(g.add_input(name, x.shape) for name, x in feeds.items()), axis=1)
    assert_matches_numpy(g.build_model(g.Relu(concatenated)), [feeds], threads=[1])


EPILOGUES = {
    "inside a branch on columns": lambda g, y: g.Pad(g.Slice(y, [0], [-3], [1]), [0, 0, 0, 3], 2.0),
    "inside a branch on rows": lambda g, y: g.Pad(g.Slice(y, [1], [99], [0]), [1, 0, 0, 0], 2.0),
    "as a narrower type": lambda g, y: g.Less(y, 0.5),
    "as a wider type": lambda g, y: g.Sin(g.CastLike(y, np.float64(0))),
    "as an index": lambda g, y: g.Gather(make_normal(2), g.CastLike(g.Less(y, 0.5), 0)),
    "in another shape": lambda g, y: g.Add(g.Reshape(y, [-1, 7]), g.add_weight(7)),
}


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_epilogue_fuses_into_matmul(programs, epilogue):
    g = GraphBuilder()
    y = g.MatMul(g.add_input("x", ["m", 5]), g.add_weight(5, 70))
    series = [{"x": make_normal(rows, 5)} for rows in (19, 2)]
    assert_matches_numpy(g.build_model(EPILOGUES[epilogue](g, y)), series, threads=[1])
    assert [type(op) for op in programs[0].ops] == [MatmulOp]


@pytest.mark.parametrize(("rows", "op_count"), [(8, 1), (4096, 2)])
def test_full_reduction_is_not_inlined_into_a_large_loop_nest(programs, rows, op_count):
    g = GraphBuilder()
    x = g.add_input("x", [rows, 32])
    assert_matches_numpy(g.build_model(g.Div(x, g.ReduceMax(x))), [{"x": make_normal(rows, 32)}], threads=[2])
    assert len(programs[0].ops) == op_count


@pytest.mark.parametrize("group", [1, 16])
@pytest.mark.parametrize(
    ("pads", "fill", "is_absorbed"),
    [
        ("0, 0, 0, 2, 0, 0, 1, 5", 0, True),
        ("0, 0, 1, 1, 0, 0, 1, 1", 1, False),
        ("0, 0, -1, 1, 0, 0, 1, 1", 0, False),
    ],
)
def test_convolution_absorbs_zero_padding(programs, group, pads, fill, is_absorbed):
    text = f"""(float[1, 16, h, v] x) => (float[1, 16, i, j] y)
        <int64[8] pads = {{{pads}}}, float fill = {{{fill}}}> {{
        r = Relu(x)  p = Pad(r, pads, fill)
        y = Conv<group = {group}, pads = [1, 0, 0, 1]>(p, w) }}"""
    model = parse_model(text, w=make_normal(16, 16 // group, 3, 3) / 4)
    assert_matches_numpy(model, [{"x": make_normal(1, 16, *size)} for size in [(9, 4), (30, 29)]], threads=[2])
    first = programs[0].ops[0].stores[0].value
    assert any(isinstance(part, scalars.Branch) for part in scalars.iterate_subexpressions(first)) != is_absorbed


def test_strided_pool_in_channels_first_layout():
    text = """(float[2, 19, h, v] x) => (float[2, 19, i, j] y) {
        y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 0]>(x) }"""
    assert_matches_numpy(parse_model(text), [{"x": make_normal(2, 19, *size)} for size in [(3, 2), (34, 41)]])


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize(
    ("kernel_size", "stride", "dilation"),
    [(4, 2, 1), (3, 2, 1), (2, 3, 1), (3, 2, 2), (4, 3, 2), (3, 1, 2)],
)
def test_conv_transpose_propagates_nan_only_within_the_kernel_window(group, kernel_size, stride, dilation):
    text = f"""(float[2, 18, h, v] x) => (float[2, c, i, j] y) {{
        y = ConvTranspose<group = {group}, strides = [{stride}, 2], dilations = [{dilation}, 1],
            pads = [1, 0, 0, 1], output_padding = [0, 1]>(x, w, b) }}"""
    model = parse_model(text, w=make_normal(18, 17, kernel_size, 2) / 4, b=make_normal(17 * group))
    x = make_normal(2, 18, 9, 7)
    x[0, 0, 4, 3] = np.nan
    assert_matches_numpy(model, [{"x": x}, {"x": x[:, :, :1, :2]}], threads=[2])
