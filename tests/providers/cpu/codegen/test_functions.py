"""The accuracy of inlined transcendental functions, and edge cases of integer arithmetic."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from onnx import helper

import partita
from tests.support.cpu.compiled import (
    assert_all_compiled,
    assert_matches_numpy,
    create_compiled_session,
)
from tests.support.graphs import GraphBuilder
from tests.support.nodes import build_node_model, make_floats, make_normal

REFERENCE_FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Erf": scipy.special.erf,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: np.where(x < -88.722835, 0, 1 / (1 + np.exp(-x))),
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
}
# The documented maximum errors, in ulp.
LIMITS = (Path(__file__).parents[4] / "docs" / "limits.md").read_text(encoding="utf-8")
BOUNDS = {
    op_type: float(bound)
    for op_types, bound in re.findall(r"^\| ([\w, ]+) \| ([\d.]+) ulp \|$", LIMITS, re.MULTILINE)
    for op_type in op_types.split(", ")
}
EDGE_CASES = make_floats(0, np.inf, np.nan, 1, 1e-45, 1e-38, 2.0**-126, 3.4028235e38, 88.72283, 88.72284, 103.97)


def measure_max_ulp_error(op_type, chunks, lanes):
    g = GraphBuilder()
    session = create_compiled_session(g.build_model(g.add_node(op_type, g.add_input("x", ["n"]))), lanes=lanes)
    max_error = 0.0
    for x in chunks:
        [actual] = session.run(None, {"x": x})
        with np.errstate(all="ignore"):
            exact = REFERENCE_FUNCTIONS[op_type](x.astype(np.float64))
            rounded = exact.astype(np.float32)
        is_finite = np.isfinite(rounded)
        if not is_finite.all():
            assert np.all(is_finite | (actual == rounded) | (np.isnan(actual) & np.isnan(rounded)))
            actual, exact, rounded = actual[is_finite], exact[is_finite], rounded[is_finite]
        assert np.array_equal(np.signbit(actual), np.signbit(rounded))
        binades = (rounded.view(np.uint32) & 0x7F80_0000).view(np.float32)
        errors = np.abs(actual - exact) / np.maximum(binades, 2.0**-126) * 2**23
        max_error = np.maximum(max_error, errors.max(initial=0))
    assert_all_compiled(session)
    return max_error


def iterate_floats(step, first=0, end=2**32):
    """Yield float32 values in order of their bit patterns, in chunks that fit in cache."""
    for start in range(first, end, span := step << 15):
        yield np.arange(start, min(start + span, end), step).astype(np.uint32).view(np.float32)


@pytest.mark.parametrize("step", [4099, pytest.param(61, marks=pytest.mark.full)])
@pytest.mark.parametrize("op_type", REFERENCE_FUNCTIONS)
def test_error_over_the_whole_range(op_type, step, lanes):
    assert measure_max_ulp_error(op_type, [EDGE_CASES, -EDGE_CASES], lanes) <= BOUNDS[op_type]
    assert measure_max_ulp_error(op_type, iterate_floats(step), lanes) <= BOUNDS[op_type]


@pytest.mark.full
@pytest.mark.parametrize("part", range(8))
@pytest.mark.parametrize("op_type", ["Exp", "Log", "Erf", "Tanh", "Sigmoid", "Sin", "Cos"])
def test_error_at_every_float(op_type, part):
    chunks = iterate_floats(1, part << 29, (part + 1) << 29)
    assert measure_max_ulp_error(op_type, chunks, lanes=0) <= BOUNDS[op_type]


@pytest.mark.parametrize(("op_type", "start"), [("Erf", 1.5), ("Tanh", 2.0)])
def test_tail_is_accurate_near_one(op_type, start, lanes):
    assert measure_max_ulp_error(op_type, [np.linspace(start, 12, 100_000, dtype=np.float32)], lanes) < 2.5


@pytest.mark.parametrize("op_type", ["Sin", "Cos", "Tan"])
def test_angles_near_multiples_of_half_pi(op_type):
    angles = (np.arange(3_000_000) * (np.pi / 2)).astype(np.float32)
    assert measure_max_ulp_error(op_type, [angles], lanes=0) <= BOUNDS[op_type]


@pytest.mark.parametrize(("op_type", "exact"), [("Pow", np.power), ("Mod", np.fmod)])
def test_binary_functions(op_type, exact, lanes):
    sizes = np.concatenate([EDGE_CASES, make_floats(0.5, 2, 3, 2**24 - 1, 1 + 2**-23), np.exp(3 * make_normal(200))])
    a, b = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    model, feeds = build_node_model(op_type, a, b, **({"fmod": 1} if op_type == "Mod" else {}))
    [actual] = create_compiled_session(model, lanes=lanes).run(None, feeds)
    with np.errstate(all="ignore"):
        expected = exact(a.astype(np.float64), b).astype(np.float32)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~is_number)
    ulp_errors = actual[is_number].view(np.int32).astype(np.int64) - expected[is_number].view(np.int32)
    assert np.abs(ulp_errors).max() <= (op_type == "Pow") and np.abs(ulp_errors).mean() < 1e-3


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8", "uint64"])
def test_integer_division_overflow(dtype, lanes):
    limits = np.iinfo(dtype)
    values = np.append(np.array([0, 1, -1, 7, -7, 2]).astype(dtype), np.array([limits.min, limits.max], dtype))
    g = GraphBuilder()
    a, b = g.add_input("a", ["m", 1], dtype), g.add_input("b", ["n"], dtype)
    model = g.build_model(g.Div(a, b), g.Mod(a, b), g.Mod(a, b, fmod=1))
    divisors = np.tile(values[values != 0], 9)
    assert_matches_numpy(model, [{"a": values[:, None], "b": divisors}], lanes, [1])


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_casts_widen_exactly_and_round_to_even(half, lanes):
    g = GraphBuilder()
    narrowed = g.Cast(g.add_input("wide", ["m"]), to=helper.np_dtype_to_tensor_dtype(np.dtype(half)))
    model = g.build_model(narrowed, g.CastLike(g.add_input("narrow", ["n"], half), "wide"))
    ties = np.arange(2**20, dtype=np.uint32) << 12
    feeds = {
        "wide": np.concatenate([ties, ties + 1]).view(np.float32),
        "narrow": np.arange(2**16, dtype=np.uint16).view(half),
    }
    with np.errstate(invalid="ignore"):
        assert_matches_numpy(model, [feeds], lanes, [1], tolerance=0)


def test_float64_to_float16_rounds_once(lanes):
    g = GraphBuilder()
    model = g.build_model(g.CastLike(g.add_input("x", ["n"], np.float64), np.float16(0)))
    float16_values = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (float16_values[1:] + float16_values[:-1]) / 2
    edges = [1e300, -1e-300, np.inf, np.nan]
    x = np.concatenate([ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf), edges])
    assert_matches_numpy(model, [{"x": x}], lanes, [1], tolerance=0)


@pytest.mark.parametrize("bad", [5, -6, 2**31, -(2**63), 2**63 - 1])
@pytest.mark.parametrize("threads", [1, 5])
def test_out_of_range_index_names_node_and_leaves_session_usable(bad, threads):
    g = GraphBuilder()
    table, indices = make_normal(5, 40), np.arange(9000) % 10 - 5
    gathered = g.Gather(table, g.add_input("indices", ["n"], np.int64))
    session = create_compiled_session(g.build_model(g.Relu(gathered)), threads)
    for index in (0, 4321, 8999):
        bad_indices = indices.copy()
        bad_indices[index] = bad
        with pytest.raises(partita.NodeFailed, match=g.nodes[0].name):
            session.run(None, {"indices": bad_indices})
        [actual] = session.run(None, {"indices": indices})
        np.testing.assert_array_equal(actual, np.maximum(table[indices], 0))
    assert_all_compiled(session)


@pytest.mark.parametrize(
    ("op_type", "shape", "indices"),
    [
        ("Gather", (1,), [0, 1]),
        ("Gather", (0, 2), [0]),
        ("Gather", (30,), [*range(30), 30]),
        ("GatherElements", (2, 2), [[0, 1], [2, 0]]),
        ("GatherND", (2, 3), [[0, 2], [0, 3]]),
    ],
)
def test_gather_operators_check_indices(op_type, shape, indices, lanes):
    model, feeds = build_node_model(op_type, make_normal(*shape), np.array(indices))
    session = create_compiled_session(model, lanes=lanes)
    with pytest.raises(partita.NodeFailed, match=op_type):
        session.run(None, feeds)
    assert_all_compiled(session)
