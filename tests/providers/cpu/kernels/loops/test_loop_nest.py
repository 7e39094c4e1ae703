"""Elementwise maps, pooling, reductions and normalisations, at sizes around vector and task boundaries."""

import numpy as np
import pytest

from tests.support.cpu.compiled import (
    assert_all_compiled,
    assert_matches_numpy,
    create_compiled_session,
)
from tests.support.graphs import GraphBuilder
from tests.support.nodes import assert_outputs_match, make_normal
from tests.support.tiny_models import TINY_MODELS

LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 2049)
MATRICES = [*((3, n) for n in LENGTHS), *((n, 5) for n in LENGTHS), (301, 333), (1, 70_001)]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "int8"])
def test_elementwise(dtype, lanes):
    g = GraphBuilder()
    x, row = g.add_input("x", ["m", "n"], dtype), g.add_input("row", ["n"], dtype)
    model = g.build_model(g.Max(g.Mul(x, row), x), g.Transpose(g.Less(x, row)), g.Concat(x, x, axis=1))
    series = (
        {"x": (4 * make_normal(m, n)).astype(dtype), "row": (4 * make_normal(n)).astype(dtype)}
        for m, n in [*MATRICES, (0, 4), (4, 0)]
    )
    assert_matches_numpy(model, series, lanes, tolerance=0)


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]], ids=str)
def test_reductions(axes, lanes):
    g = GraphBuilder()
    x = g.add_input("x", ["m", "n"])
    results = [g.add_node(f"Reduce{kind}", x, axes) for kind in ("Mean", "Max", "L2", "LogSumExp")]
    model = g.build_model(*results, g.ArgMin(x, axis=axes[0]))
    # All negative, so that a 0 in a masked-off lane would change a maximum.
    assert_matches_numpy(model, ({"x": make_normal(*shape) - 6} for shape in MATRICES), lanes)


def test_empty_and_nan_reductions(lanes):
    g = GraphBuilder()
    x = g.add_input("x", ["m", "n"])
    kinds = ("Sum", "Prod", "Max", "Min")
    model = g.build_model(*(g.add_node(f"Reduce{kind}", x, [axis]) for kind in kinds for axis in (0, 1)))
    with_nan = make_normal(71, 70)
    np.fill_diagonal(with_nan, np.nan)
    assert_matches_numpy(model, ({"x": x} for x in (make_normal(0, 3), make_normal(3, 0), with_nan)), lanes)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(axis, lanes):
    g = GraphBuilder()
    x = g.add_input("x", ["m", "n"])
    model = g.build_model(g.Softmax(x, axis=axis), g.LogSoftmax(g.Neg(x), axis=axis))
    shapes = [*MATRICES, (0, 4), (4, 0)]
    assert_matches_numpy(model, ({"x": 30 * make_normal(*shape)} for shape in shapes), lanes)


def test_layer_and_rms_normalization(lanes):
    g = GraphBuilder(23)
    x, scale = g.add_input("x", ["m", "n"]), g.add_input("scale", ["n"])
    model = g.build_model(g.LayerNormalization(x, scale, scale), g.RMSNormalization(x, scale))
    series = ({"x": make_normal(m, n) + 3, "scale": make_normal(n)} for m, n in [*MATRICES, (0, 4)])
    assert_matches_numpy(model, series, lanes)


def generate_images(channels, rank):
    sizes = [(2, 9, 11, 4), (1, 4, 4, 4), (3, 33, 70, 5), (0, 5, 5, 5)]
    return ({"x": make_normal(batch, channels, *space[:rank]) - 2} for batch, *space in sizes)


def test_normalizations_by_channel(lanes):
    g = GraphBuilder()
    x, scale, bias = g.add_input("x", [None, 18, None, None]), g.add_weight(18), g.add_weight(18)
    model = g.build_model(
        g.InstanceNormalization(x, scale, bias),
        g.GroupNormalization(x, scale, bias, num_groups=3),
        g.BatchNormalization(x, scale, bias, g.add_weight(18), g.add_weight(18, scale=0.1, mean=1)),
        g.LRN(x, size=5),
    )
    assert_matches_numpy(model, generate_images(18, 2), lanes)


POOLS = [
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
    {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [0, 1, 1, 0], "ceil_mode": 1},
    {"kernel_shape": [2], "dilations": [3], "pads": [1, 1]},
    {"kernel_shape": [2, 3, 2], "strides": [1, 2, 3], "auto_pad": "SAME_UPPER"},
]


@pytest.mark.parametrize("attributes", POOLS, ids=lambda attributes: str(attributes["kernel_shape"]))
def test_pools(attributes, lanes):
    g, rank = GraphBuilder(), len(attributes["kernel_shape"])
    x = g.add_input("x", [None, 3, *[None] * rank])
    channels_last = g.Conv(x, g.add_weight(19, 3, *[1] * rank))
    model = g.build_model(
        g.MaxPool(x, **attributes),
        g.AveragePool(x, count_include_pad=1, **attributes),
        g.AveragePool(channels_last, **attributes),
        g.GlobalMaxPool(channels_last),
    )
    assert_matches_numpy(model, generate_images(3, rank), lanes)


def test_average_of_only_padding_is_zero():
    g = GraphBuilder()
    x = g.add_input("x", [1, 2, "n"])
    model = g.build_model(g.AveragePool(x, kernel_shape=[2], dilations=[3], pads=[1, 1]))
    assert_matches_numpy(model, [{"x": make_normal(1, 2, 2)}])


@pytest.mark.parametrize("name", TINY_MODELS)
def test_tiny_models(name, lanes):
    model, feeds = TINY_MODELS[name](layer_count=1)
    assert_matches_numpy(model, [feeds(), feeds(1), feeds(3, 101)], lanes)


@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_empty_batch(name):
    model, feeds = TINY_MODELS[name](layer_count=1)
    assert_matches_numpy(model, [feeds(batch=0)])


def copy_unaligned(x):
    return np.frombuffer(bytearray(b"?" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)


MEMORY_LAYOUTS = {
    "column-major": np.asfortranarray,
    "every other": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": copy_unaligned,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}


def test_results_are_independent_of_input_layout(lanes):
    model, feeds = TINY_MODELS["llama_step"](layer_count=1)
    session = create_compiled_session(model, 2, lanes)
    for name, apply_layout in MEMORY_LAYOUTS.items():
        relaid = {key: apply_layout(array) for key, array in feeds().items()}
        contiguous = {key: np.array(x, x.dtype.name, order="C") for key, x in relaid.items()}
        assert_outputs_match(session.run(None, relaid), session.run(None, contiguous), 0, name)
        assert all(np.array_equal(relaid[key], contiguous[key]) for key in relaid)
    assert_all_compiled(session)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, np.bool_])
def test_short_strides_stay_in_bounds(dtype, lanes):
    g = GraphBuilder()
    x = g.add_input("x", ["n"], dtype)
    steps = [g.Slice(x, [0], [999], [0], [step]) for step in (2, 3, 4)]
    backwards = g.Slice(x, [-1], [-999], [0], [-1])
    model = g.build_model(*steps, backwards, g.Concat(*steps, backwards, axis=0))
    sizes = 200, 1, 2, 31, 46, 61, 64, 65
    series = ({"x": np.maximum(make_normal(n) * 20, 0).astype(dtype)} for n in sizes)
    assert_matches_numpy(model, series, lanes, threads=[1])
