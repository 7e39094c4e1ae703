"""AffineGrid, RoiAlign, DeformConv and Col2Im, compiled."""

import numpy as np
import pytest

from tests.support.lowering import assert_lowered, assert_refused
from tests.support.nodes import make_floats, make_ints, make_normal

ROIS = make_floats(0, 0, 6, 4, -3, -2, 20, 9, 2.5, 1.25, 2.75, 3, 5, 4, 1, 1).reshape(4, 4)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("sizes", [(5, 19), (1, 1), (3, 1, 4)])
def test_affine_grid(sizes, align_corners):
    theta = make_normal(2, len(sizes), len(sizes) + 1)
    assert_lowered("AffineGrid", theta, make_ints(2, 3, *sizes), align_corners=align_corners)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("transform", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("ratio", [1, 3])
def test_roi_align(mode, transform, ratio):
    node = {"mode": mode, "coordinate_transformation_mode": transform, "sampling_ratio": ratio}
    node |= {"output_height": 2, "output_width": 3, "spatial_scale": 0.8, "symbolic": ratio == 1}
    assert_lowered("RoiAlign", make_normal(2, 19, 5, 7), ROIS, make_ints(0, 1, 1, 0), **node)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("corner", "image", "cause"),
    [(0, -1, "batch_indices contains"), (0, 2, "batch_indices contains"), (np.inf, 0, "finite")],
)
def test_roi_align_validates_regions(batch, corner, image, cause):
    inputs = make_normal(batch, 3, 5, 7), make_floats(0, 0, corner, 3)[None], make_ints(image)
    assert_refused("RoiAlign", *inputs, sampling_ratio=2, message=cause)


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 3)])
def test_deform_conv(group, offset_group):
    x, w = make_normal(2, 18, 7, 6), make_normal(4, 18 // group, 3, 2)
    offset, mask = (make_normal(2, offset_group * count, 4, 5) * 2 for count in (12, 6))
    node = {"group": group, "offset_group": offset_group, "tolerance": 1e-4}
    node |= {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    assert_lowered("DeformConv", x, w, offset, constants=[1], **node)
    assert_lowered("DeformConv", x, w, offset, make_normal(4), mask, symbolic=True, **node)


@pytest.mark.parametrize(
    ("patches", "sliding"), [(5 * 20, {}), (4 * 7, {"strides": [2, 3], "dilations": [1, 2], "pads": [1, 0, 1, 1]})]
)
def test_col2im(patches, sliding):
    assert_lowered("Col2Im", make_normal(2, 18, patches), make_ints(7, 21), make_ints(3, 2), **sliding)
