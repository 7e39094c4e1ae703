"""Convolutions and pools with random attributes, against onnxruntime."""

import numpy as np
import pytest

from partita_cpu.reference.nn import convolution
from tests.support.nodes import (
    assert_matches_onnxruntime,
    assert_outputs_match,
    make_floats,
    make_normal,
    run_numpy,
)

SEEDS = range(80)


def make_random_windows(rng, *, dilate=True, same_needs_overlap=False):
    """Draw spatial sizes, and the attributes of a window that fits them."""
    rank = int(rng.integers(1, 4))
    kernel_shape = rng.integers(1, 4, rank)
    auto_pad = str(rng.choice(["NOTSET"] * 4 + ["VALID", "SAME_UPPER", "SAME_LOWER"]))
    is_same = auto_pad.startswith("SAME")
    # onnxruntime mishandles SAME with dilations, and for pools with strides beyond the kernel.
    dilations = rng.integers(1, 3 if dilate and not is_same else 2, rank)
    strides = rng.integers(1, kernel_shape + 1 if is_same and same_needs_overlap else 4, rank)
    attributes = {
        "kernel_shape": kernel_shape.tolist(),
        "strides": strides.tolist(),
        "dilations": dilations.tolist() if dilate else None,
        "auto_pad": auto_pad,
        "pads": rng.integers(0, np.tile(kernel_shape, 2)).tolist() if auto_pad == "NOTSET" else None,
    }
    return ((kernel_shape - 1) * dilations + rng.integers(2, 7, rank)).tolist(), attributes


@pytest.mark.parametrize("seed", SEEDS)
def test_conv(seed):
    rng = np.random.default_rng(seed)
    sizes, attributes = make_random_windows(rng)
    batch, group, inputs, filters = rng.integers(1, 4, 4).tolist()
    x = make_normal(batch, group * inputs, *sizes)
    w = make_normal(group * filters, inputs, *attributes["kernel_shape"])
    bias = make_normal(group * filters) if seed % 2 else None
    opset = [7, 11, 22][seed % 3]
    assert_matches_onnxruntime("Conv", x, w, bias, group=group, opset=opset, **attributes)


@pytest.mark.parametrize("limit", [1, 500, 2000])
def test_conv_runs_im2col_in_blocks(monkeypatch, limit):
    monkeypatch.setattr(convolution, "_MAX_IM2COL_ELEMENTS", limit)
    assert_matches_onnxruntime("Conv", make_normal(5, 2, 7, 6), make_normal(3, 2, 3, 3), pads=[1] * 4)


@pytest.mark.parametrize("seed", SEEDS)
def test_conv_transpose(seed):
    rng = np.random.default_rng(seed)
    sizes, attributes = make_random_windows(rng)
    batch, group, inputs, filters = rng.integers(1, 4, 4).tolist()
    x = make_normal(batch, group * inputs, *sizes)
    w = make_normal(group * inputs, filters, *attributes["kernel_shape"])
    if seed % 3 == 0:
        attributes["output_padding"] = rng.integers(0, attributes["strides"]).tolist()
    elif seed % 3 == 1:
        default_shape = run_numpy("ConvTranspose", x, w, group=group, **attributes)[0].shape[2:]
        attributes["output_shape"] = (default_shape - rng.integers(0, 2, len(sizes))).tolist()
    bias = make_normal(group * filters)
    assert_matches_onnxruntime("ConvTranspose", x, w, bias, group=group, **attributes)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_pool(op_type, seed):
    rng = np.random.default_rng(seed)
    is_opset_8 = seed % 4 == 0
    sizes, attributes = make_random_windows(rng, dilate=not is_opset_8, same_needs_overlap=True)
    if not is_opset_8:
        attributes["ceil_mode"] = int(rng.integers(2))
    flag = int(rng.integers(2))
    attributes |= {
        "MaxPool": {"storage_order": flag, "outputs": 2},
        "AveragePool": {"count_include_pad": flag},
        "LpPool": {"p": 2 + flag},
    }[op_type]
    assert_matches_onnxruntime(op_type, make_normal(2, 3, *sizes), opset=8 if is_opset_8 else 22, **attributes)


@pytest.mark.parametrize("op_type", ["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 2, 3, 4, 5)])
def test_global_pool(op_type, shape):
    assert_matches_onnxruntime(op_type, make_normal(*shape))


def test_max_pool_selects_nan_but_never_padding():
    x = make_floats(-np.inf, 1, np.nan, 2, 3).reshape(1, 1, 5)
    actual = run_numpy("MaxPool", x, kernel_shape=[2], strides=[2], pads=[1, 0], outputs=2)
    assert_outputs_match(actual, [make_floats(-np.inf, np.nan, 3)[None, None], np.array([[[0, 2, 4]]])])


def test_average_pool_excludes_taps_beyond_padding():
    attributes = {"kernel_shape": [3], "strides": [3], "pads": [1, 1], "count_include_pad": 1}
    actual = run_numpy("AveragePool", make_floats(3, 3, 3)[None, None], ceil_mode=1, **attributes)
    assert_outputs_match(actual, [make_floats(2, 1.5)[None, None]])


@pytest.mark.parametrize("output_shape", [None, np.array([2, 3, 5, 5])])
def test_max_unpool(output_shape):
    size = 4 if output_shape is None else 5
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled = run_numpy("MaxPool", make_normal(2, 3, size, size), outputs=2, **window)
    assert_matches_onnxruntime("MaxUnpool", *pooled, output_shape, **window)


@pytest.mark.parametrize(
    ("op_type", "weights", "shape"),
    [
        ("Conv", [make_normal(4, 2, 3)], (0, 4, 3)),
        ("ConvTranspose", [make_normal(2, 4, 3)], (0, 4, 7)),
        ("MaxPool", [], (0, 2, 3)),
        ("AveragePool", [], (0, 2, 3)),
    ],
)
def test_empty_batch(op_type, weights, shape):
    assert_outputs_match(run_numpy(op_type, make_normal(0, 2, 5), *weights, kernel_shape=[3]), [make_normal(*shape)])
