"""NonMaxSuppression selects the same boxes as the NumPy tier."""

import numpy as np
import pytest

import partita
from partita_cpu.kernels.sorting import non_max_suppression
from tests.support.cpu.compiled import assert_matches_numpy
from tests.support.lowering import assert_refused, create_model_with_weights
from tests.support.models import parse_model
from tests.support.nodes import (
    NUMPY_TIER,
    assert_outputs_match,
    make_floats,
    make_ints,
    make_normal,
)

NMS = "NonMaxSuppression"
LIMITS = [
    [],
    [make_ints(-1)],
    [make_ints(5)],
    [make_ints(2**63 - 1), make_floats(0.25)],
    [make_ints(40), make_floats(1), make_floats(-np.inf)],
    [make_ints(99), make_floats(0.5), make_floats(0.5)],
    [make_ints(99), None, make_floats(0)],
]


def generate_coarse_values(rng, *shape, odd):
    """Draw from few distinct values, so that scores tie and IoUs equal the threshold."""
    values = rng.integers(-6, 7, shape).astype(np.float32) / 2
    special_values = rng.choice(make_floats(np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e-42, 3e38), shape)
    return np.where(rng.random(shape) < odd, special_values, values)


def generate_feeds(counts):
    rng = np.random.default_rng(0)
    for count in counts:
        for odd in (0, 0.1):
            yield {
                "x0": generate_coarse_values(rng, 2, count, 4, odd=odd),
                "x1": generate_coarse_values(rng, 2, 3, count, odd=odd),
            }


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limits", LIMITS, ids=str)
def test_ties_and_special_values(lanes, centred, limits):
    series = list(generate_feeds([0, 1, 15, 16, 17, 256, 257, 600]))
    node = {"center_point_box": centred, "constants": (2, 3, 4), "symbolic": True}
    model, _ = create_model_with_weights(NMS, *series[0].values(), *limits, **node)
    assert_matches_numpy(model, series, lanes, threads=[1])


def test_limit_inputs_may_change():
    [inputs] = list(generate_feeds([50]))[:1]
    model, feeds = create_model_with_weights(NMS, *inputs.values(), make_ints(3), make_floats(0.1), make_floats(0))
    changes = [{}, {"x2": make_ints(20)}, {"x3": make_floats(0.6)}, {"x4": make_floats(2.5)}]
    assert_matches_numpy(model, [feeds | change for change in changes], threads=[1])


def test_results_span_several_kernel_calls(monkeypatch):
    monkeypatch.setattr(non_max_suppression, "_MAX_ROWS_PER_CALL", 30)
    model, feeds = create_model_with_weights(NMS, make_normal(2, 40, 4), make_normal(2, 5, 40), make_ints(10))
    assert_matches_numpy(model, [feeds], threads=[1])


def test_strided_inputs():
    model, feeds = create_model_with_weights(NMS, make_normal(1, 4, 30).mT, make_normal(1, 30, 2).mT, make_ints(9))
    expected = partita.InferenceSession(model, providers=NUMPY_TIER).run(None, feeds)
    assert_outputs_match(partita.InferenceSession(model).run(None, feeds), expected)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([make_normal(1, 3, 4), make_normal(1, 1, 9), make_ints(1)], "boxes has shape"),
        ([make_normal(1, 3, 4), make_normal(1, 3), make_ints(1)], "rank 3"),
        ([make_normal(1, 3, 4), make_normal(1, 1, 3), make_ints(1, 2)], "expected a single element"),
        (
            [make_normal(1, 3, 4), make_normal(1, 1, 3), make_ints(1), make_floats(np.nan)],
            r"iou_threshold is .*; expected a value in \[0, 1\]",
        ),
    ],
)
def test_invalid_inputs(inputs, message):
    assert_refused(NMS, *inputs, message=message, symbolic=True)


def test_parallel_nodes_split_surrounding_region_once():
    steps = "".join(
        f"s{n} = {op}(s)  k{n} = NonMaxSuppression(b, s{n}, most)  r{n} = Neg(k{n}) "
        for n, op in enumerate(["Sin", "Cos", "Tanh"])
    )
    model = parse_model(f"""(float[1, 9, 4] b, float[1, 1, 9] s) => (int64[n, 3] y)
        <int64[1] most = {{4}}> {{ {steps} y = Concat<axis = 0>(r0, r1, r2) }}""")
    assert_matches_numpy(model, [{"b": make_normal(1, 9, 4), "s": make_normal(1, 1, 9)}], threads=[1])
    assert len({record.region for record in partita.InferenceSession(model).placement()}) == 5


def test_inside_loop_body():
    model = parse_model("""(float[1, 9, 4] b, float[1, 1, 9] s) => (int64[2, 1, 3] y)
        <int64[1] most = {1}, int64 trip_count = {2}> {
        y = Loop(trip_count, ) <body = body (int64 i, bool go) => (bool on, int64[1, 3] k) {
            on = Identity(go)
            k = NonMaxSuppression(b, s, most)
        }>
    }""")
    feeds = {"b": make_normal(1, 9, 4), "s": make_normal(1, 1, 9)}
    session = partita.InferenceSession(model, partita.SessionOptions(allow_fallback=False))
    assert session.run(None, feeds)[0].tolist() == [[[0, 0, feeds["s"].argmax()]]] * 2
