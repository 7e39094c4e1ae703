"""Einsum on both tiers, against numpy.einsum."""

import numpy as np
import pytest

from partita.ir import dtypes
from partita.operators.geometry import einsum
from tests.support.cpu.compiled import assert_all_compiled, create_compiled_session
from tests.support.lowering import (
    assert_lowered,
    assert_refused,
    choose_option,
    create_model_with_weights,
    record_traces,
)
from tests.support.nodes import assert_outputs_match, make_normal, run_numpy


def generate_problem(seed):
    """Generate operands of small integers, so that every summation order has the same result."""
    rng = np.random.default_rng(seed)
    sizes = {label: choose_option(rng, 1, 2, 3, 4, 5, 19) for label in "abcAB"}
    ellipsis_shape = [choose_option(rng, 2, 3) for _ in range(choose_option(rng, 0, 0, 1, 2))]
    terms, operands = [], []
    for _ in range(choose_option(rng, 1, 2, 2, 3, 4, 5)):
        labels = [choose_option(rng, *sizes) for _ in range(rng.integers(4))]
        operand_sizes = {label: 1 if rng.random() < 0.15 else size for label, size in sizes.items()}
        shape = [operand_sizes[label] for label in labels]
        if ellipsis_shape and rng.random() < 0.7:
            position, part = rng.integers(len(labels) + 1), ellipsis_shape[rng.integers(len(ellipsis_shape) + 1) :]
            labels.insert(position, "...")
            shape[position:position] = [choose_option(rng, size, size, 1) for size in part]
        terms.append(choose_option(rng, "", " ").join(labels))
        operands.append(np.asarray(rng.integers(-2, 3, shape)))
    equation = ",".join(terms)
    if rng.random() < 0.7:
        output_labels = [label for label in sizes if label in equation and rng.random() < 0.6]
        equation += " -> " + "".join(rng.permutation(output_labels + ["..."] * ("..." in equation)))
    dtype = choose_option(rng, np.float32, np.float32, np.float32, np.int32, np.int64)
    expected = np.asarray(np.einsum(equation, *operands)).astype(dtype)
    return equation, [x.astype(dtype) for x in operands], expected


def run_compiled(equation, operands, **options):
    model, feeds = create_model_with_weights("Einsum", *operands, equation=equation, **options)
    session = create_compiled_session(model)
    results = session.run(None, feeds)
    assert_all_compiled(session)
    return results


def test_numpy_tier_matches_numpy_einsum():
    for equation, operands, expected in map(generate_problem, range(400)):
        assert_outputs_match(run_numpy("Einsum", *operands, equation=equation), [expected], 0, equation)


@pytest.mark.parametrize("seed", range(40))
def test_compiled_tier_matches_numpy_einsum(seed):
    equation, operands, expected = generate_problem(seed)
    options = {"symbolic": seed % 2 == 0, "constants": [1] * (seed % 3 == 0)}
    assert_outputs_match(run_compiled(equation, operands, **options), [expected], 0, equation)


@pytest.mark.parametrize("dtype", [*dtypes.INTEGERS, *dtypes.FLOATS], ids=str)
def test_every_numeric_dtype(dtype):
    a, b = np.arange(12).reshape(2, 2, 3) * 9, np.arange(12).reshape(3, 4)
    expected = [np.einsum("iij,jk->k", a, b).astype(dtype)]  # Narrow integers wrap.
    operands = a.astype(dtype), b.astype(dtype)
    assert_outputs_match(run_numpy("Einsum", *operands, equation="iij,jk->k"), expected, 0)
    if dtype != dtypes.FLOAT64:
        assert_outputs_match(run_compiled("iij,jk->k", operands), expected, 0)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 17, 8), (2, 3, 21, 8)]),
        ("abcd,dbe->eca", [(5, 6, 7, 9), (9, 6, 33)]),
        ("ij,jk->ik", [(3, 0), (0, 4)]),
        ("ij,jk->ik", [(0, 3), (3, 4)]),
    ],
)
def test_tiled_and_empty_contractions(equation, shapes):
    operands = [make_normal(*shape) for shape in shapes]
    assert_outputs_match(run_compiled(equation, operands), [np.einsum(equation, *operands)], 1e-4)


def test_ellipsis_omitted_from_output_is_summed():
    x = make_normal(2, 3, 4)
    assert_outputs_match(run_numpy("Einsum", x, equation="...i->i"), [x.sum((0, 1))])


def test_contraction_order_avoids_large_intermediates():
    steps = einsum.plan_contractions(einsum.parse_equation("ij,jk,kl,l->i", [(90, 90)] * 3 + [(90,)]))
    assert [step.output for step in steps] == [("k",), ("j",), ("i",)]


def test_contraction_planning_does_not_specialize_sizes(monkeypatch):
    traces = record_traces(monkeypatch)
    other_feeds = {"x0": make_normal(5, 9), "x1": make_normal(9, 40), "x2": make_normal(40, 3)}
    operands = make_normal(30, 20), make_normal(20, 6), make_normal(6, 7)
    assert_lowered("Einsum", *operands, equation="ij,jk,kl", symbolic=True, extra_feeds=[other_feeds])
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("equation", "shapes", "message"),
    [
        ("ij,jk", [(2, 3)], "2 terms for 1 operands"),
        ("ijk", [(2, 3)], "does not fit an operand of rank 2"),
        ("i", [(2, 3)], "does not fit an operand of rank 2"),
        ("i1", [(2, 3)], "must be letters"),
        ("...i...", [(2, 3)], "at most one ellipsis"),
        ("ij->i->j", [(2, 3)], "must be letters"),
        ("ij->ii", [(2, 3)], "repeats a label"),
        ("ij->k", [(2, 3)], "'k' is in no input"),
        ("ii", [(1, 3)], "diagonal"),
        ("ij,jk", [(2, 3), (4, 5)], "label 'j' has both size 3 and 4"),
        ("...j,...j", [(2, 3), (4, 3)], "under the ellipsis"),
    ],
)
def test_invalid_equations(equation, shapes, message):
    operands = [make_normal(*shape) for shape in shapes]
    assert_refused("Einsum", *operands, equation=equation, message=message)
