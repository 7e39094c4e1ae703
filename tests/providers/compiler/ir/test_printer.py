"""The text form of each compiler stage, as the logger shows it."""

import logging
import random

import numpy as np
import pytest

from partita.ir.dtypes import FLOAT32
from partita_compiler.ir import printer, scalars, tensors
from partita_compiler.ir.provenance import Provenance
from tests.support.cpu.compiled import assert_all_compiled, create_compiled_session
from tests.support.models import parse_model
from tests.support.nodes import make_normal
from tests.support.random_graphs import generate_graph

TWO_LAYERS = """(float[n, 4] x) => (float[n, 4] y) {
    [first] a = MatMul(x, w)  [relu] b = Relu(a)  [second] y = MatMul(b, v)
}"""
FEEDS = {"x": make_normal(3, 4)}
SEVERAL_KERNELS = "not inlined: it has consumers in several kernels"
FUSED = "tensor graph after layout assignment and fusion"


def make_two_layers():
    return parse_model(TWO_LAYERS, w=make_normal(4, 8), v=make_normal(8, 4))


@pytest.fixture
def log_stages(caplog):
    """A function that runs a model and returns the logged text of each stage, by title."""

    def run_model(model, feeds=FEEDS):
        session = create_compiled_session(model)
        with caplog.at_level(logging.DEBUG, "partita"):
            session.run(None, feeds)
        assert_all_compiled(session)
        return {title: text for title, _, text in (message.partition(":\n") for message in caplog.messages)}

    return run_model


def test_tensor_graph_format(log_stages):
    assert log_stages(make_two_layers())["tensor graph after tracing"].splitlines()[:5] == [
        "t0: float32[s0, 4] = Input(input_index=0)",
        "t1: float32[4, 8] = Weight(array=float32[4, 8])  # MatMul 'first'",
        "t2: float32[s0, 8] = Contraction(axes=(i0 < s0, i1 < 8), reduction_axes=(i2 < 4), left=t0[i0, i2], "
        "right=t1[i2, i1])  # MatMul 'first'",
        "t3: float32[s0, 8] = Compute(axes=(i3 < s0, i4 < 8), body=v0)  # Relu 'relu'",
        "    v0 = max(t2[i3, i4], 0.0)",
    ]


def test_kernel_ir_shows_buffers_offsets_and_guards(log_stages):
    stages = log_stages(make_two_layers())
    assert "b2 = Buffer(dtype=float32, size=8*s0) at offset0\n" in stages["kernel IR"]
    assert "= v0)  # MatMul 'first', Relu 'relu'\n    v0 = max(Accumulator(), 0.0)\n" in stages["kernel IR"]
    assert stages["specialization"].splitlines() == [
        "guard s0 >= 1",
        "guard s1 == 4",
        "size arguments (s0)",
        "offset0 = 0",
        "offset1 = offset0 + align(max(32 * s0), 256)",
        "output float32[s0, 4]",
    ]


@pytest.mark.parametrize(
    ("nodes", "note"),
    [
        ("[p] a = Relu(x)  y = Neg(a)", "inlined"),
        ("[p] y = Relu(x)", "not inlined: it is an output"),
        ("[p] a = Relu(x)  y = MatMul(a, w)", "not inlined: a consumer reads it only from memory"),
        ("[p] a = Relu(x)  b = ReduceMax(a)  c = Mul(b, w)  d = MatMul(x, c)  y = Add(a, d)", SEVERAL_KERNELS),
        ("[p] y = MatMul(x, w)", "epilogue ends: it reaches an output"),
        ("[p] a = MatMul(x, w)  y = Softmax(a)", "epilogue ends: a consumer is not elementwise"),
        (
            "[p] a = MatMul(x, w)  b = MatMul(x, v)  y = Add(a, b)",
            "epilogue ends: a consumer belongs to another matmul",
        ),
    ],
)
def test_fusion_decision_has_a_reason(log_stages, nodes, note):
    text = f"(float[n, 4] x) => (float[n, 4] y) {{ {nodes} }}"
    assert f"'p'; {note}" in log_stages(parse_model(text, w=make_normal(4, 4), v=-make_normal(4, 4)))[FUSED]


def test_attention_rejection_has_a_reason(log_stages):
    text = "(float[n, 4] x) => (float[n, 4] y) { a = Softmax(x)  y = MatMul(a, w) }"
    titles = log_stages(parse_model(text, w=make_normal(4, 4)))
    assert any("[s0, 4] is not fused into attention: no matmul of two computed operands" in title for title in titles)


def test_loop_body_is_indented(log_stages):
    text = """(int64 count, float[n, 4] x) => (float[n, 4] y) {
        y = Loop<body = step (int64 i, bool on, float[?, ?] a) => (bool on, float[?, ?] b) {
            b = Tanh(a)
        }>(count, "", x)
    }"""
    stages = log_stages(parse_model(text), FEEDS | {"count": np.array(2)})
    for title in "tensor graph after tracing", "kernel IR":
        assert any(line.startswith("  | ") and "tanh(" in line for line in stages[title].splitlines())


def test_names_from_the_model_are_escaped(log_stages):
    model = make_two_layers()
    model.graph.node[1].name = name = "%s {0}\nguard \x1b[2J'"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "1 if False else\n0"
    stages = log_stages(model)
    assert f"Relu {name!r}" in stages["kernel IR"]
    assert not any("\x1b" in text or "False" in text for text in stages.values())


def test_shared_subexpressions_are_printed_once():
    value = tensors.Tensor(FLOAT32, (), tensors.Input(0)).load_scalar()
    for _ in range(50):
        value = scalars.apply_function("add", value, value)
    assert printer.format_graph([tensors.compute_tensor((), lambda _: value)], Provenance()).count("add(") == 50


def test_nothing_is_formatted_without_debug_logging(monkeypatch):
    monkeypatch.delattr(printer, "_Printer")
    session = create_compiled_session(make_two_layers())
    session.run(None, FEEDS)
    assert_all_compiled(session)


@pytest.mark.parametrize("seed", range(6))
def test_logging_does_not_change_the_specialization(log_stages, specializations, seed):
    model, [feeds, *_] = generate_graph(random.Random(seed).randrange)
    log_stages(model, feeds)
    count = len(specializations)
    create_compiled_session(model).run(None, feeds)
    assert specializations[:count] == specializations[count:]
