"""Resize and Upsample with random attributes, against onnxruntime."""

import numpy as np
import pytest

from tests.support.nodes import (
    assert_matches_onnxruntime,
    assert_outputs_match,
    make_floats,
    make_ints,
    make_normal,
    run_numpy,
)

TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode, transform, seed):
    rng = np.random.default_rng([seed, TRANSFORMS.index(transform)])
    height, width = rng.integers(4, 10, 2).tolist()
    roi = scales = sizes = None
    if transform == "tf_crop_and_resize":
        roi = make_floats(0, 0, *rng.uniform(-0.2, 0.4, 2), 1, 1, *rng.uniform(0.6, 1.2, 2))
    if seed % 2 and roi is None:
        scales = make_floats(1, 1, *rng.choice([0.25, 0.5, 0.75, 1.25, 1.5, 2, 3], 2))
    else:
        sizes = make_ints(1, 2, height + rng.choice([-3, -1, 4]), width + rng.choice([-2, 1, 7]))
    assert_matches_onnxruntime(
        "Resize",
        *(make_normal(1, 2, height, width), roi, scales, sizes),
        mode=mode,
        coordinate_transformation_mode=transform,
        nearest_mode=ROUNDINGS[seed // 2 % 4],
        exclude_outside=int(mode == "cubic" and seed % 3 == 0),
        cubic_coeff_a=-0.5 if seed % 4 else -0.75,
        extrapolation_value=9.0,
        tolerance=1e-4,
    )


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_antialias_and_aspect_ratio(mode, policy):
    assert_matches_onnxruntime(
        "Resize",
        *(make_normal(1, 2, 12, 18), None, None, make_ints(6, 8)),
        mode=mode,
        axes=[3, 2],
        antialias=1,
        keep_aspect_ratio_policy=policy,
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("factors", [(2, 3), (1.5, 2.5), (0.6, 0.7), (0.75, 1.25)])
def test_opsets_7_to_11(mode, factors):
    x, scales = make_normal(1, 2, 10, 10), make_floats(1, 1, *factors)
    assert_matches_onnxruntime("Resize", x, scales, mode=mode, opset=10)
    assert_matches_onnxruntime("Resize", x, make_floats(), scales, mode=mode, opset=11)
    if min(factors) >= 1:
        assert_matches_onnxruntime("Upsample", x, scales, mode=mode, opset=9)
        assert_matches_onnxruntime("Upsample", x, scales=scales.tolist(), mode=mode, opset=7)


def test_nearest_supports_strings():
    actual = run_numpy("Resize", np.array(["a", "b"], object), None, make_floats(2))
    assert_outputs_match(actual, [np.array(list("aabb"), object)])


def test_cubic_overshoot_saturates_integers():
    x = np.array([0, 0, 255, 255], np.uint8)
    [actual] = run_numpy("Resize", x, None, make_floats(2), mode="cubic")
    assert actual.dtype == np.uint8
    assert actual[:3].tolist() == [0] * 3
    assert actual[-3:].tolist() == [255] * 3


def test_empty_batch():
    actual = run_numpy("Resize", make_normal(0, 3), None, make_floats(1, 2), mode="linear")
    assert_outputs_match(actual, [make_normal(0, 6)])
