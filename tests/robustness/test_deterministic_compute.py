"""With `use_deterministic_compute`, a result does not depend on the inputs of earlier runs."""

import numpy as np
import pytest

import partita
from partita_compiler.backend import compiled_region
from tests.support.cpu.compiled import assert_all_compiled
from tests.support.models import parse_model
from tests.support.nodes import make_normal

# Each model has an algorithm that is selected by size. The first shape is the one whose result is compared.
CASES = {
    "convolution": (
        "(float[n, 64, h, v] x) => (float[n, 64, h, v] y) { y = Conv<pads=[1, 1, 1, 1]>(x, w) }",
        {"w": make_normal(64, 64, 3, 3) / 24},
        [(1, 64, size, size) for size in (56, 16, 17, 21)],
    ),
    "reduction": (
        "(float[m, n] x) => (float[1, 1] y) { y = ReduceMean(x) }",
        {},
        [(300, 4000), (20, 30), (2, 70000)],
    ),
    "einsum": (
        '(float[m, n] x) => (float[m, n] y) { y = Einsum<equation="ab,cb,cd->ad">(x, x, x) }',
        {},
        [(200, 20), (20, 200)],
    ),
}


def create_session(text, weights):
    options = partita.SessionOptions(use_deterministic_compute=True)
    return partita.InferenceSession(parse_model(text, **weights), options, ["CPUExecutionProvider"])


@pytest.mark.parametrize("case", CASES)
def test_result_is_independent_of_first_shape(case):
    text, weights, shapes = CASES[case]
    results = []
    for first_shape in shapes:
        session = create_session(text, weights)
        session.run(None, {"x": np.zeros(first_shape, np.float32)})
        results += session.run(None, {"x": make_normal(*shapes[0])})
        assert_all_compiled(session)
    assert len({result.tobytes() for result in results}) == 1


def test_region_stays_compiled_past_specialization_limit(monkeypatch):
    monkeypatch.setattr(compiled_region, "_MAX_SPECIALIZATIONS", 2)
    session = create_session("(float[a, b] x) => (float[a, b] y) { y = Tanh(x) }", {})
    [expected] = session.run(None, {"x": make_normal(5, 7)})
    for shape in (0, 3), (3, 0), (0, 0):
        session.run(None, {"x": make_normal(*shape)})
    np.testing.assert_array_equal(session.run(None, {"x": make_normal(5, 7)})[0], expected)
    assert_all_compiled(session)
