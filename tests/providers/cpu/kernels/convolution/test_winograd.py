"""Winograd convolution, with sizes on both sides of the patch and block boundaries."""

import math

import numpy as np
import pytest

from partita_cpu.kernels.convolution import winograd_planning
from partita_cpu.kernels.convolution.toom_cook import POINT_COUNTS, Transform
from tests.support.cpu.compiled import verify_and_list_kernels
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal

IMAGES = [(1, 30, 33), (2, 7, 9), (1, 1, 1), (3, 4, 5), (1, 17, 2)]
SIGNALS = [(1, 700), (2, 37), (1, 1), (3, 5)]

# Channels, filters, taps, dilations, and the inputs' sizes, of which the first decides the plan.
CASES = {
    "square": (32, 64, [3, 3], [1, 1], IMAGES),
    "ragged channels": (35, 71, [3, 3], [1, 1], IMAGES),
    "dilated": (48, 24, [3, 3], [2, 3], IMAGES),
    "wide": (32, 48, [5, 5], [1, 1], IMAGES),
    "one column": (40, 32, [7, 1], [1, 1], IMAGES),
    "even": (64, 64, [2, 4], [1, 1], IMAGES),
    "1-D": (64, 40, [3], [1], SIGNALS),
    "1-D dilated": (32, 32, [7], [12], SIGNALS),
    "3-D": (48, 48, [1, 3, 3], [1, 1, 1], [(1, 3, 12, 13), (2, 2, 3, 5)]),
}


def build_convolution_model(channels, filters, taps, dilations, space=None):
    g = GraphBuilder()
    x = g.add_input("x", [None, channels, *(space or [None] * len(taps))])
    total_pads = [(count - 1) * dilation for count, dilation in zip(taps, dilations, strict=True)]
    pads = [n // 2 for n in total_pads] + [n - n // 2 for n in total_pads]
    w = g.add_weight(filters, channels, *taps, scale=(channels * math.prod(taps)) ** -0.5)
    y = g.Conv(x, w, g.add_weight(filters), pads=pads, dilations=dilations)
    return g.build_model(g.LeakyRelu(y))


@pytest.fixture(autouse=True)
def _ignore_expected_acceptance(monkeypatch):
    monkeypatch.setattr(winograd_planning, "is_usually_accepted", lambda *_: True)


def run_and_list_kernels(model, series, lanes):
    return verify_and_list_kernels(model, series, lanes, tolerance=5e-5)


@pytest.mark.parametrize("case", CASES)
def test_convolution(case, lanes):
    channels, *rest, sizes = CASES[case]
    series = ({"x": make_normal(batch, channels, *space)} for batch, *space in sizes)
    assert "Winograd" in run_and_list_kernels(build_convolution_model(channels, *rest), series, lanes)


def test_separate_input_transform(lanes, monkeypatch):
    plans = winograd_planning._list_plans
    monkeypatch.setattr(winograd_planning, "_list_plans", lambda *a: (p for p in plans(*a) if not p.is_fused))
    series = [{"x": make_normal(batch, 130, *space)} for batch, *space in IMAGES]
    series[0]["x"][..., 5:12, 7:20] = 0  # The patches at its border use the direct kernel.
    assert "WinogradInputs" in run_and_list_kernels(build_convolution_model(130, 140, [3, 3], [1, 1]), series, lanes)


def test_static_shape_with_unit_axis():
    model = build_convolution_model(64, 64, [5, 1], [1, 1], space=[301, 1])
    assert "Winograd" in run_and_list_kernels(model, [{"x": make_normal(1, 64, 301, 1)}], 0)


def test_non_finite_inputs_affect_only_their_windows(lanes):
    x = make_normal(1, 32, 30, 33)
    x[0, 3, 0, 0], x[0, 31, 13, 14], x[0, 7, 29, 20] = np.inf, -np.inf, np.nan
    assert "Winograd" in run_and_list_kernels(build_convolution_model(32, 40, [3, 3], [1, 1]), [{"x": x}], lanes)


class FakeValue(float):
    """A float with the part of the `Value` interface that the transforms use."""

    builder = property(lambda self: self)

    def fma(self, a, b, c):
        return FakeValue(a * b + c)

    def __add__(self, other):
        return FakeValue(float(self) + other)

    def __sub__(self, other):
        return FakeValue(float(self) - other)

    def __mul__(self, other):
        return FakeValue(float(self) * other)


@pytest.mark.parametrize("points", POINT_COUNTS)
def test_transforms_match_correlation(points):
    for taps in range(2, points + 1):
        transform = Transform(points - taps + 1, taps)
        x, w = make_normal(points, dtype=float), make_normal(taps, dtype=float, seed=1)
        pairs = zip(
            transform.transform_inputs([*map(FakeValue, x)]), transform.compute_filter_matrix() @ w, strict=True
        )
        actual = transform.transform_outputs([a * b for a, b in pairs])
        np.testing.assert_allclose(actual, np.correlate(x, w), atol=1e-12)
