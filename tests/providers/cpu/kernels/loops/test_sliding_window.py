"""Convolution in narrow groups and pooling, at widths around the size of a pixel group."""

import numpy as np
import pytest

from tests.support.cpu.compiled import assert_matches_numpy, verify_and_list_kernels
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal

WIDTHS = (45, 17, 2, 3, 4, 5, 7, 8, 9, 16)


@pytest.mark.parametrize(("channels", "taps", "stride", "dilation"), [(19, 3, 1, 1), (32, 5, 2, 1), (6, 7, 1, 2)])
def test_depthwise_then_pooling(channels, taps, stride, dilation, lanes):
    g = GraphBuilder()
    y = g.Conv(
        g.add_input("x", [None, channels, None, None]),
        g.add_weight(channels, 1, taps, taps),
        g.add_weight(channels),
        group=channels,
        pads=[taps // 2 * dilation] * 4,
        strides=[stride] * 2,
        dilations=[dilation] * 2,
    )
    y = g.MaxPool(g.HardSwish(y), kernel_shape=[3, 3], pads=[1] * 4)
    y = g.AveragePool(y, kernel_shape=[2, 3], pads=[1] * 4, strides=[1, 2])
    model = g.build_model(g.Transpose(y, perm=[0, 2, 3, 1]), g.GlobalMaxPool(y))
    series = [{"x": make_normal(2, channels, 5, width)} for width in WIDTHS]
    series[0]["x"][1, 2, 3, 4] = np.nan
    assert "WindowKernel" in verify_and_list_kernels(model, series, lanes)


@pytest.mark.parametrize("length", [2, 7, 13, 100])
def test_rows_of_fixed_length(length, lanes):
    g = GraphBuilder()
    x = g.add_input("x", [1, 24, length])
    y = g.Conv(x, g.add_weight(24, 1, 9), group=24, pads=[8, 0])
    assert_matches_numpy(g.build_model(g.Conv(y, g.add_weight(5, 24, 1))), [{"x": make_normal(1, 24, length)}], lanes)


def test_channels_first_output_is_transposed_afterwards(lanes):
    g = GraphBuilder()
    x = g.add_input("x", [2, 19, "m", "n"])
    model = g.build_model(g.Relu(g.Conv(x, g.add_weight(19, 1, 3, 3), group=19, pads=[1] * 4)))
    series = ({"x": make_normal(2, 19, 5, width)} for width in WIDTHS)
    assert verify_and_list_kernels(model, series, lanes) == {"WindowKernel", "TransposeKernel"}


@pytest.mark.parametrize(("groups", "group_channels", "filters"), [(5, 8, 8), (9, 4, 4), (13, 1, 2), (7, 3, 4)])
def test_narrow_groups_do_not_mix(groups, group_channels, filters, lanes):
    g, channels = GraphBuilder(), groups * group_channels
    x = g.Conv(g.add_input("x", [2, channels, "h", "w"]), g.add_weight(channels, 1, 1, 1), group=channels)
    weight = g.add_weight(groups * filters, group_channels, 3, 3)
    first, second = (g.Conv(x, weight, group=groups, pads=[1] * 4, strides=[n, n]) for n in (1, 2))
    results = g.Transpose(first, perm=[0, 2, 3, 1]), second
    series = [{"x": make_normal(2, channels, h, w)} for h, w in ((1, 3), (5, 19))]
    series[1]["x"][0, group_channels, 2, 9] = np.nan
    assert "WindowKernel" in verify_and_list_kernels(g.build_model(*results), series, lanes)


@pytest.mark.parametrize(("groups", "channels"), [(2, 58), (4, 36), (2, 6)])
def test_shuffled_channels(groups, channels, lanes):
    g = GraphBuilder()
    x = g.Conv(g.add_input("x", [1, 3, "h", 9]), g.add_weight(channels, 3, 1, 1))
    transposed = g.Transpose(g.Reshape(x, [1, groups, channels // groups, -1, 9]), perm=[0, 2, 1, 3, 4])
    shuffled = g.Reshape(transposed, [1, channels, -1, 9])
    window = g.Conv(shuffled, g.add_weight(channels, 1, 3, 3), group=channels, pads=[1] * 4)
    mixed = g.Conv(g.Concat(g.Relu(shuffled), window, axis=1), g.add_weight(20, 2 * channels, 1, 1))
    assert verify_and_list_kernels(g.build_model(mixed), [{"x": make_normal(1, 3, 4, 9)}], lanes)


@pytest.mark.parametrize("groups", [1, 5])
def test_exported_group_norm_keeps_channels_last(groups):
    g = GraphBuilder()
    x = g.Conv(g.add_input("x", ["n", 3, "h", "w"]), g.add_weight(20, 3, 1, 1))
    flat = g.InstanceNormalization(g.Reshape(x, [0, groups, -1]), g.add_weight(groups), g.add_weight(groups))
    y = g.AveragePool(g.Reshape(flat, g.Shape(x)), kernel_shape=[3, 3], pads=[1] * 4)
    model = g.build_model(g.Transpose(y, perm=[0, 2, 3, 1]))
    series = [{"x": make_normal(2, 3, 5, width)} for width in (19, 2)]
    assert "WindowKernel" in verify_and_list_kernels(model, series)


def test_float16_depthwise_filters():
    g = GraphBuilder()
    x = g.Transpose(g.add_input("x", [1, 5, "w", 24], np.float16), perm=[0, 3, 1, 2])
    y = g.Conv(x, make_normal(24, 1, 3, 3, dtype=np.float16), group=24, pads=[1] * 4)
    model = g.build_model(g.Transpose(y, perm=[0, 2, 3, 1]))
    series = [{"x": make_normal(1, 5, 19, 24, dtype=np.float16)}]
    assert "WindowKernel" in verify_and_list_kernels(model, series, tolerance=2e-3)
