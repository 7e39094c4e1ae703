"""GEMM with dot-product instructions: 8-bit results are exact, and bfloat16 operands are rounded once."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

import partita
from partita.ir.dtypes import BFLOAT16, FLOAT32
from partita_compiler.ir.tensors import Contraction, sort_topologically
from partita_cpu.codegen.target import Target, get_host_target
from partita_cpu.compiled_tier import CompiledTier
from tests.support.cpu.compiled import assert_all_compiled, assert_matches_numpy
from tests.support.cpu.guard_pages import copy_with_guards
from tests.support.graphs import GraphBuilder
from tests.support.lowering import generate_integers, record_traces
from tests.support.nodes import NUMPY_TIER, assert_outputs_match, make_normal
from tests.support.tiny_models import TINY_MODELS

INT8_DTYPES = (np.uint8, np.int8)
ROWS = (*range(1, 10), 13, 193)
# K and N. A step reads four 8-bit or two 16-bit values, and a K block has 768 steps.
MATRICES = ((1, 1), (6, 17), (8, 48), (3074, 65))

needs_bfloat16 = pytest.mark.skipif(not get_host_target().multiplies_bfloat16, reason="needs bfloat16 instructions")


@pytest.mark.parametrize(("left", "right"), list(itertools.product(INT8_DTYPES, INT8_DTYPES)))
def test_matmul_integer(left, right, lanes):
    g, rng, results = GraphBuilder(), np.random.default_rng(0), []
    x, x_zero = g.add_input("x", ["m", 3074], left), g.add_input("zero", [], left)
    for k_size, columns in MATRICES:
        w, w_zero = (generate_integers(rng, right, k_size, columns), generate_integers(rng, right, columns))
        results.append(g.MatMulInteger(g.Slice(x, [0], [k_size], [1]), w, x_zero, w_zero))
    series = ({"x": generate_integers(rng, left, m, 3074), "zero": generate_integers(rng, left)} for m in ROWS)
    assert_matches_numpy(g.build_model(*results), series, lanes, threads=[2], tolerance=0)


@pytest.mark.skipif(not get_host_target().is_x86, reason="only x86 has pmaddwd")
def test_int8_without_vnni(lanes, monkeypatch):
    def get_target_without_vnni(tier):
        target = get_host_target(tier.options["lanes"])
        return replace(target, features=re.sub(r"\+(\w*vnni)", r"-\1", target.features))

    monkeypatch.setattr(CompiledTier, "_target", property(get_target_without_vnni))
    test_matmul_integer(np.uint8, np.int8, lanes)
    test_extreme_int8_values_do_not_saturate(lanes)


def test_extreme_int8_values_do_not_saturate(lanes):
    g, w = GraphBuilder(), np.tile(np.array([-128, 127], np.int8), (4000, 9))
    model = g.build_model(g.MatMulInteger(g.add_input("x", ["m", 4000], np.uint8), w))
    assert_matches_numpy(model, [{"x": np.full((7, 4000), 255, np.uint8)}], lanes, tolerance=0)


@pytest.mark.parametrize(("group", "k_size", "filters"), [(1, 3, 17), (2, 8, 6), (1, 360, 1)])
def test_conv_integer_pads_with_the_zero_point(group, k_size, filters, lanes):
    g, rng = GraphBuilder(), np.random.default_rng(k_size)
    w, w_zero = (generate_integers(rng, np.uint8, filters, k_size, 3, 3), generate_integers(rng, np.uint8, filters))
    x = g.add_input("x", ["n", group * k_size, "h", "w"], np.int8)
    y = g.ConvInteger(x, w, np.int8(-7), w_zero, group=group, pads=[1, 0, 2, 1], strides=[1, 2])
    sizes = [(2, group * k_size, 9, 8), (1, group * k_size, 3, 3)]
    series = ({"x": generate_integers(rng, np.int8, *size)} for size in sizes)
    assert_matches_numpy(g.build_model(y), series, lanes, threads=[2], tolerance=0)


@pytest.mark.parametrize("has_instructions", [True, False])
@pytest.mark.parametrize("shape", [(70,), (9, 70), (3, 41, 70), (2, 3, 5, 70)])
def test_dynamically_quantized_layer(shape, has_instructions, monkeypatch):
    if not has_instructions:
        monkeypatch.setattr(Target, "int8_operand_dtype", None)
    g, w = GraphBuilder(), generate_integers(np.random.default_rng(0), np.int8, 70, 33)
    x = g.add_input("x", [*[None] * (len(shape) - 1), 70])
    quantized, scale, zero = g.add_node("DynamicQuantizeLinear", x, outputs=3)
    sums = g.Cast(g.MatMulInteger(quantized, w, zero), to=1)
    y = g.Add(g.Mul(sums, g.Mul(scale, g.add_weight(33))), g.add_weight(33))
    assert_matches_numpy(g.build_model(y), [{"x": make_normal(*shape)}], threads=[2], tolerance=0)


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize(
    ("op_type", "x_shape", "w_shape", "axis", "attributes"),
    [
        ("MatMul", (2, 7, 22), (22, 17), 1, {}),
        ("Gemm", (7, 22), (17, 22), 0, {"transB": 1, "alpha": 0.5}),
        ("Conv", (2, 6, 9, 8), (17, 6, 3, 3), 0, {"pads": [1, 1, 1, 1]}),
    ],
)
def test_dequantized_operands_use_integer_gemm(op_type, x_shape, w_shape, axis, attributes, per_column, monkeypatch):
    g, rng, traces = GraphBuilder(), np.random.default_rng(0), record_traces(monkeypatch)
    x = g.DequantizeLinear(g.add_input("x", x_shape, np.uint8), np.float32(0.02), np.uint8(100))
    parameter_shape = (17,) if per_column else ()
    scale, zero = (
        np.asarray(rng.uniform(0.001, 0.002, parameter_shape), FLOAT32),
        generate_integers(rng, np.int8, *parameter_shape),
    )
    w = g.DequantizeLinear(generate_integers(rng, np.int8, *w_shape), scale, zero, axis=axis)
    feeds = {"x": generate_integers(rng, np.uint8, *x_shape)}
    assert_matches_numpy(g.build_model(g.add_node(op_type, x, w, **attributes)), [feeds], threads=[2])
    [sums] = [t for t in sort_topologically(traces[0]) if isinstance(t.source, Contraction)]
    assert sums.dtype == (np.int32 if get_host_target().int8_operand_dtype else FLOAT32)


def test_scales_along_k_use_float32_gemm():
    g, rng = GraphBuilder(), np.random.default_rng(0)
    x = g.DequantizeLinear(g.add_input("x", [5, 8], np.uint8), np.float32(0.02))
    w = g.DequantizeLinear(generate_integers(rng, np.int8, 8, 8), np.abs(make_normal(8)) / 99, axis=0)
    assert_matches_numpy(g.build_model(g.MatMul(x, w)), [{"x": generate_integers(rng, np.uint8, 5, 8)}])


def round_to_bfloat16(x):
    return x.astype(BFLOAT16).astype(FLOAT32)


def create_bfloat16_session(model):
    options = partita.SessionOptions(precision="bfloat16")
    return partita.InferenceSession(model, options, ["CPUExecutionProvider"])


@needs_bfloat16
@pytest.mark.parametrize(
    ("op_type", "weight", "shapes", "attributes"),
    [
        *(("MatMul", (k, n), [(m, k) for m in ROWS], {}) for k, n in MATRICES[1:]),
        ("Conv", (17, 10, 3, 3), [(2, 10, 9, 8), (1, 10, 20, 21)], {"pads": [1, 1, 1, 1]}),
        ("Conv", (6, 4, 2), [(2, 8, 9)], {"group": 2, "strides": [2]}),
    ],
)
def test_bfloat16_rounds_each_operand(op_type, weight, shapes, attributes):
    def build_model(w):
        g = GraphBuilder()
        x = g.add_input("x", [None, shapes[0][1], *[None] * (len(weight) - 2)])
        return g.build_model(g.add_node(op_type, x, w, **attributes))

    w = make_normal(*weight, seed=1) / 8
    session = create_bfloat16_session(build_model(w))
    reference = partita.InferenceSession(build_model(round_to_bfloat16(w)), providers=NUMPY_TIER)
    for x in itertools.starmap(make_normal, shapes):
        expected = reference.run(None, {"x": round_to_bfloat16(x)})
        assert_outputs_match(session.run(None, {"x": copy_with_guards(x)}), expected, 1e-4)
    assert_all_compiled(session)


@needs_bfloat16
@pytest.mark.parametrize(("k_size", "size"), [(16, 48), (48, 16), (64, 64), (20, 16), (512, 512)])
def test_attention_in_bfloat16(k_size, size):
    g = GraphBuilder()
    q, k, v = (g.add_input("q", [2, "m", k_size]), g.add_input("k", [2, "n", k_size]), g.add_input("v", [2, "n", size]))
    weights = g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])))
    model = g.build_model(g.MatMul(weights, v))
    session, reference = (create_bfloat16_session(model), partita.InferenceSession(model, providers=NUMPY_TIER))
    for m, n in [(70, 97), (17, 1), (1, 5), (130, 200)]:
        feeds = {
            "q": make_normal(2, m, k_size) / k_size**0.5,
            "k": make_normal(2, n, k_size, seed=1),
            "v": make_normal(2, n, size, seed=2),
        }
        [actual] = session.run(None, {name: copy_with_guards(x) for name, x in feeds.items()})
        [expected] = reference.run(None, feeds)
        assert np.linalg.norm(actual - expected) < 6e-3 * np.linalg.norm(expected)
    assert_all_compiled(session)


@needs_bfloat16
@pytest.mark.parametrize("name", TINY_MODELS)
def test_tiny_models_in_bfloat16(name):
    model, feeds = TINY_MODELS[name]()
    session, inputs = create_bfloat16_session(model), feeds()
    expected_outputs = partita.InferenceSession(model, providers=NUMPY_TIER).run(None, inputs)
    for actual, expected in zip(session.run(None, inputs), expected_outputs, strict=True):
        assert np.linalg.norm(actual - expected) <= 2e-2 * np.linalg.norm(expected)
    assert_all_compiled(session)


@needs_bfloat16
def test_bfloat16_with_dynamically_sliced_weight():
    g, w = GraphBuilder(), round_to_bfloat16(make_normal(8, 40))
    x = g.add_input("x", ["m", 8])
    session = create_bfloat16_session(g.build_model(g.MatMul(x, g.Slice(w, [0], g.Shape(x, end=1), [1]))))
    inputs = round_to_bfloat16(make_normal(5, 8))
    assert_outputs_match(session.run(None, {"x": inputs}), [inputs @ w[:, :5]], 1e-5)
    assert_all_compiled(session)
