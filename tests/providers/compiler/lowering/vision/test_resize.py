"""Resize, Upsample and GridSample against the NumPy tier."""

import numpy as np
import pytest

from partita.operators.geometry.resampling import CROP, ROUNDINGS, TRANSFORMS
from tests.support.lowering import assert_lowered, choose_option, record_traces
from tests.support.nodes import make_floats, make_ints, make_normal


@pytest.mark.parametrize("seed", range(36))
def test_random_attributes(seed):
    rng = np.random.default_rng(seed)
    x = make_normal(2, 3, choose_option(rng, 1, 4, 7), choose_option(rng, 5, 10, 21))
    scales, sizes, policy = None, None, "stretch"
    if rng.random() < 0.5:
        scales = make_floats(choose_option(rng, 1, 1.5, 2, 3), choose_option(rng, 0.5, 0.6, 0.7, 2, 2.3, 4))
    else:
        sizes = make_ints(choose_option(rng, 1, 4, 9, 14), choose_option(rng, 1, 3, 10, 42))
        policy = choose_option(rng, "stretch", "stretch", "not_smaller")
    assert_lowered(
        "Resize",
        *(x, None, scales, sizes),
        constants=choose_option(rng, (), (2, 3)),
        symbolic=choose_option(rng, True, False),
        axes=[2, -1],
        mode=("nearest", "linear", "cubic")[seed % 3],
        coordinate_transformation_mode=choose_option(rng, *(name for name in TRANSFORMS if name != CROP)),
        nearest_mode=choose_option(rng, *ROUNDINGS),
        exclude_outside=choose_option(rng, 0, 1),
        cubic_coeff_a=choose_option(rng, -0.5, -0.75),
        keep_aspect_ratio_policy=policy,
    )


@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(op_type, opset, mode):
    scales = make_floats(1, 1, 2.5, 0.6 if op_type == "Resize" else 3)
    assert_lowered(op_type, make_normal(1, 2, 5, 9), scales, constants=[1], opset=opset, mode=mode)


@pytest.mark.parametrize(("dtype", "mode"), [(np.uint8, "nearest"), (np.float16, "linear"), (np.float64, "cubic")])
def test_other_dtypes(dtype, mode):
    x = np.abs(make_normal(4, 6) * 20).astype(dtype)
    assert_lowered("Resize", x, None, make_floats(1.5, 2), mode=mode, tolerance=1e-3)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_new_sizes_do_not_recompile(monkeypatch, mode):
    traces, x, other = record_traces(monkeypatch), make_normal(4, 6), {"x0": make_normal(9, 11)}
    assert_lowered("Resize", x, None, make_floats(2, 1.5), mode=mode, symbolic=True, constants=[2], extra_feeds=[other])
    other |= {"x3": make_ints(5, 30)}
    assert_lowered("Resize", x, None, None, make_ints(7, 4), mode=mode, symbolic=True, extra_feeds=[other])
    assert len(traces) == 2


@pytest.mark.parametrize(("transform", "rounding"), [("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")])
def test_nearest_with_integer_scales_is_view(monkeypatch, transform, rounding):
    traces = record_traces(monkeypatch)
    assert_lowered(
        "Resize",
        *(make_normal(2, 4, 6), None, make_floats(1, 2, 3)),
        constants=[2],
        symbolic=True,
        coordinate_transformation_mode=transform,
        nearest_mode=rounding,
    )
    assert [output.source.is_view for (output,) in traces] == [True]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding_mode, align_corners):
    volume = {"x0": make_normal(1, 2, 3, 1, 4), "x1": make_normal(1, 2, 3, 5, 3) * 2}
    node = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    assert_lowered("GridSample", make_normal(2, 3, 5, 7), make_normal(2, 4, 19, 2) * 2, symbolic=True, **node)
    assert_lowered("GridSample", *volume.values(), **node)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_grid_sample_propagates_nan_position(padding_mode):
    grid = make_normal(1, 2, 3, 2)
    grid[0, 1, 1, 0] = np.nan
    assert_lowered("GridSample", make_normal(1, 2, 4, 5), grid, padding_mode=padding_mode)
