"""The operators that warp, pool, decode and assemble images, against onnxruntime."""

import io

import numpy as np
import pytest
from PIL import Image

import partita
from tests.support.nodes import (
    assert_matches_onnxruntime,
    assert_outputs_match,
    make_floats,
    make_ints,
    make_normal,
    run_numpy,
)

IMAGE = make_normal(2, 4, 7, 9)
BOXES = 4 + 5 * make_normal(20, 4)  # Some are inverted, and some are outside the image.
BATCH_INDICES = np.arange(20) % 2


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize(
    ("mode", "opset", "sizes"),
    [
        ("bilinear", 16, (5, 6)),
        ("bicubic", 16, (5, 6)),
        ("nearest", 20, (5, 6)),
        ("cubic", 22, (2, 3)),
        ("linear", 20, (3, 4, 5)),
        ("nearest", 20, (3, 4, 5)),
    ],
)
def test_grid_sample(padding_mode, align_corners, mode, opset, sizes):
    x, grid = make_normal(2, 3, *sizes), 1.5 * make_normal(2, *sizes[::-1], len(sizes))
    node = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    assert_matches_onnxruntime("GridSample", x, grid, opset=opset, tolerance=1e-4, **node)


@pytest.mark.parametrize(("pixels", "outside"), [(make_ints(2**60 + 1, 3), 0), (["a", "b"], "")])
def test_nearest_sampling_copies_any_dtype(pixels, outside):
    x = np.array(pixels, object if outside == "" else None).reshape(1, 1, 2)
    (actual,) = run_numpy("GridSample", x, make_floats(0.5, -0.5, 9).reshape(1, 3, 1), mode="nearest")
    assert actual.ravel().tolist() == [pixels[1], pixels[0], outside]


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("sizes", [(4, 5), (2, 3, 4)])
def test_affine_grid(align_corners, sizes):
    theta = make_normal(2, len(sizes), len(sizes) + 1)
    assert_matches_onnxruntime("AffineGrid", theta, make_ints(2, 3, *sizes), align_corners=align_corners)


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 1), (1, 2), (2, 4)])
@pytest.mark.parametrize(
    ("node", "sizes"),
    [({"pads": [1, 0, 1, 2]}, (8, 9)), ({"strides": [2, 1], "dilations": [1, 2]}, (3, 5))],
)
def test_deform_conv(group, offset_group, node, sizes):
    offset, mask = (
        make_normal(2, offset_group * 12, *sizes),
        make_normal(2, offset_group * 6, *sizes),
    )
    inputs = IMAGE, make_normal(6, 4 // group, 2, 3), offset, make_normal(6), mask
    assert_matches_onnxruntime("DeformConv", *inputs, group=group, offset_group=offset_group, opset=22, **node)


@pytest.mark.parametrize(("mode", "sampling_ratio"), [("avg", 0), ("avg", 2), ("max", 0), ("max", 1)])
@pytest.mark.parametrize(
    "node",
    [
        {"opset": 16},
        {"opset": 16, "coordinate_transformation_mode": "output_half_pixel"},
        {"opset": 10},
    ],
)
def test_roi_align(mode, sampling_ratio, node):
    boxes = BOXES
    if not sampling_ratio:  # onnxruntime fails to choose a ratio for an inverted box.
        boxes = np.sort(BOXES.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    bins = {"output_height": 2, "output_width": 3, "sampling_ratio": sampling_ratio}
    assert_matches_onnxruntime("RoiAlign", IMAGE, boxes, BATCH_INDICES, mode=mode, spatial_scale=0.8, **bins, **node)


@pytest.mark.parametrize("spatial_scale", [0.5, 1.0])
def test_max_roi_pool(spatial_scale):
    rois = np.column_stack([BATCH_INDICES, BOXES.round()]).astype(np.float32)
    node = {"pooled_shape": [2, 3], "spatial_scale": spatial_scale}
    assert_matches_onnxruntime("MaxRoiPool", IMAGE, rois, **node)


@pytest.mark.parametrize("center_point_box", [0, 1])
@pytest.mark.parametrize(
    "limits",
    [
        [],
        [make_ints(5)],
        [make_ints(99), make_floats(0.2)],
        [make_ints(9), make_floats(0.4), make_floats(0.5)],
        [make_ints(0)],
    ],
)
def test_non_max_suppression(center_point_box, limits):
    boxes, scores = (
        np.abs(make_normal(2, 400, 4)).round(1),
        make_normal(2, 3, 400).round(1),
    )  # With ties.
    assert_matches_onnxruntime("NonMaxSuppression", boxes, scores, *limits, center_point_box=center_point_box, opset=11)


@pytest.mark.parametrize(
    ("image", "block", "blocks", "node"),
    [
        ((5, 6), (2, 3), 16, {}),
        ((5, 6), (2, 3), 12, {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2]}),
        ((3, 4, 5), (1, 2, 3), 27, {}),
    ],
)
def test_col2im(image, block, blocks, node):
    assert_matches_onnxruntime("Col2Im", make_normal(2, 12, blocks), make_ints(*image), make_ints(*block), **node)


def test_image_decoder():
    pixels, file = np.arange(60, dtype=np.uint8).reshape(4, 5, 3), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    stream = np.frombuffer(file.getvalue(), np.uint8)
    assert_outputs_match(run_numpy("ImageDecoder", stream), [pixels])
    assert_outputs_match(run_numpy("ImageDecoder", stream, pixel_format="BGR"), [pixels[..., ::-1]])
    assert run_numpy("ImageDecoder", stream[:45])[0].shape == (0, 0, 3)


@pytest.mark.parametrize(
    ("op_type", "inputs", "shape"),
    [
        ("GridSample", [IMAGE[:0], make_normal(0, 2, 3, 2)], (0, 4, 2, 3)),
        ("GridSample", [IMAGE, make_normal(2, 0, 3, 2)], (2, 4, 0, 3)),
        ("DeformConv", [IMAGE[:0], make_normal(3, 4, 1, 1), make_normal(0, 2, 7, 9)], (0, 3, 7, 9)),
        ("RoiAlign", [IMAGE, BOXES[:0], BATCH_INDICES[:0]], (0, 4, 1, 1)),
        ("NonMaxSuppression", [make_normal(1, 0, 4), make_normal(1, 2, 0), make_ints(3)], (0, 3)),
        ("Col2Im", [make_normal(0, 2, 3), make_ints(4), make_ints(2)], (0, 1, 4)),
    ],
)
def test_empty_tensors(op_type, inputs, shape):
    assert run_numpy(op_type, *inputs)[0].shape == shape


@pytest.mark.parametrize(
    ("op_type", "inputs", "node", "cause"),
    [
        ("GridSample", [IMAGE, make_normal(2, 2, 2, 3)], {}, r"grid has shape \[2, 2, 2, 3\]; expected"),
        ("GridSample", [IMAGE, make_normal(2, 2, 2, 2)], {"mode": "area"}, "mode 'area'"),
        ("AffineGrid", [make_normal(1, 2, 3), make_ints(2, 1, 3, 3)], {}, "theta"),
        ("DeformConv", [IMAGE, make_normal(3, 4, 1, 1), make_normal(2, 2, 9, 7)], {}, "offset"),
        ("RoiAlign", [IMAGE, BOXES, BATCH_INDICES - 1], {}, "batch_indices contains -1"),
        ("MaxRoiPool", [IMAGE, BOXES], {"pooled_shape": [1, 1]}, "rois"),
        ("NonMaxSuppression", [make_normal(1, 3, 4), make_normal(1, 1, 2)], {}, "boxes"),
        ("Col2Im", [make_normal(1, 2, 4), make_ints(4), make_ints(2)], {}, "3 blocks"),
    ],
)
def test_invalid_nodes(op_type, inputs, node, cause):
    with pytest.raises(partita.PartitaError, match=cause):
        run_numpy(op_type, *inputs, **node)
