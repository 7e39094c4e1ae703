"""Fused attention, with sizes on both sides of the query and key block boundaries."""

import itertools
from unittest import mock

import numpy as np
import pytest

from partita_compiler.passes.attention_fusion import MAX_HEAD_SIZE
from partita_cpu.backend import kernel_selection
from tests.support.cpu.compiled import assert_matches_numpy
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal

QUERIES = (1, 2, 3, 4, 5, 6, 8, 9, 16, 17, 33, 48, 49, 64, 65, 130)
KEYS = (1, 2, 7, 9, 64, 65, 95, 96, 97, 193)


def build_attention_model(head_size, value_size, zeroes_nan=False, dtype=np.float32):
    g = GraphBuilder()
    query, key = (g.add_input("query", [2, "q", head_size], dtype), g.add_input("key", [2, "k", head_size], dtype))
    scores = g.Mul(g.MatMul(query, g.Transpose(key, perm=[0, 2, 1])), dtype(head_size**-0.5))
    weights = g.Softmax(g.Add(scores, g.add_input("mask", ["q", "k"], dtype)))
    if zeroes_nan:
        weights = g.Where(g.IsNaN(weights), dtype(0), weights)
    return g.build_model(g.MatMul(weights, g.add_input("value", [2, "k", value_size], dtype)))


def create_feeds(head_size, value_size, mask):
    queries, keys = mask.shape
    return {
        "query": make_normal(2, queries, head_size),
        "key": make_normal(2, keys, head_size, seed=1),
        "value": make_normal(2, keys, value_size, seed=2),
        "mask": mask,
    }


def check_attention(model, series, lanes, is_fused=True, tolerance=1e-4):
    with mock.patch.object(
        kernel_selection, "build_attention_kernels", wraps=kernel_selection.build_attention_kernels
    ) as spy:
        assert_matches_numpy(model, series, lanes, tolerance=tolerance)
    assert spy.called == is_fused


def test_query_and_key_counts(lanes):
    sizes = [*itertools.product(QUERIES, KEYS), (0, 5), (5, 0)]
    check_attention(
        build_attention_model(24, 20), (create_feeds(24, 20, make_normal(*value_size)) for value_size in sizes), lanes
    )


@pytest.mark.parametrize(
    ("head_size", "value_size"),
    [(2, 3), (15, 17), (16, 64), (65, 7), (MAX_HEAD_SIZE, MAX_HEAD_SIZE), (MAX_HEAD_SIZE + 1, 8)],
)
def test_head_sizes(head_size, value_size, lanes):
    series = (create_feeds(head_size, value_size, make_normal(*counts)) for counts in [(3, 5), (64, 100)])
    check_attention(build_attention_model(head_size, value_size), series, lanes, is_fused=head_size <= MAX_HEAD_SIZE)


@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_fully_masked_blocks_and_rows(zeroes_nan, lanes):
    def create_mask(mask_value):
        values = make_normal(19, 200)
        values[0] = values[1, :100] = values[2, 96:] = values[3, 1:] = values[18, :-1] = mask_value
        values[4] *= 300  # Most weights underflow, and the running maximum changes between blocks.
        return values

    mask_value = (-np.inf, np.finfo(np.float32).min, np.nan, np.inf)
    check_attention(
        build_attention_model(24, 20, zeroes_nan),
        (create_feeds(24, 20, create_mask(value)) for value in mask_value),
        lanes,
    )


@pytest.mark.parametrize("queries", [2, 19])
def test_zeroed_row_is_nan_for_non_finite_value(queries, lanes):
    feeds = create_feeds(24, 20, make_normal(queries, 200))
    feeds["mask"][1] = -np.inf
    feeds["value"][0, 150, 3], feeds["value"][1, 0, 17] = np.nan, np.inf
    check_attention(build_attention_model(24, 20, zeroes_nan=True), [feeds], lanes)


def test_quotient_batch_size(lanes):
    """`QueryRows` and `QueryBlock` both compute the quotient, in separate branches."""
    g = GraphBuilder()
    query = g.Transpose(g.Reshape(g.add_input("x", ["q", "n"]), [0, -1, 2]), perm=[1, 0, 2])
    scores = g.MatMul(query, g.Transpose(g.add_input("key", ["b", "k", 2]), perm=[0, 2, 1]))
    weights = g.Softmax(g.Add(scores, g.add_input("mask", ["b", "q", "k"])))
    model = g.build_model(g.MatMul(weights, g.add_input("value", ["k", 6])))
    shapes = {"x": (4, 6), "key": (3, 33, 2), "mask": (3, 4, 33), "value": (33, 6)}
    check_attention(model, [{name: make_normal(*shape) for name, shape in shapes.items()}], lanes)


def test_repeated_scale_factor(lanes):
    """This arises from a soft cap of 2 and a head size of 4. Only the first factor moves to the queries."""
    g = GraphBuilder()
    scores = g.MatMul(g.add_input("query", ["q", 4]), g.add_input("key", [4, "k"]))
    weights = g.Softmax(g.Tanh(g.Mul(g.Mul(scores, 0.5), 0.5)))
    model = g.build_model(g.MatMul(weights, g.add_input("value", ["k", 6])))
    check_attention(model, [{"query": make_normal(9, 4), "key": make_normal(4, 7), "value": make_normal(7, 6)}], lanes)


def create_padded_causal_mask(queries, keys, mask_value):
    """Return a causal mask that also masks the last 20 keys for every query."""
    last_visible = np.minimum(np.arange(queries)[:, None] + (keys - queries), keys - 20)
    return np.where(np.arange(keys) <= last_visible, make_normal(queries, keys), np.float32(mask_value))


@pytest.mark.parametrize("queries", [2, 70])
def test_skipping_masked_keys_preserves_results(queries, lanes):
    def generate_feeds():
        for mask_value in (-np.inf, np.finfo(np.float32).min, -1e4, -30):
            yield create_feeds(24, 20, create_padded_causal_mask(queries, 130, mask_value))
        outliers = [("key", 1e5), ("key", np.nan), ("value", np.inf), ("value", np.nan)]
        for name, number in outliers:
            feeds = create_feeds(24, 20, create_padded_causal_mask(queries, 130, -1e4))
            feeds[name][0, -2, 3] = number
            yield feeds
        for row in (0, -1):  # A fully masked query weights all keys equally.
            mask = create_padded_causal_mask(queries, 130, np.finfo(np.float32).min)
            mask[row] = mask.min()
            yield create_feeds(24, 20, mask)

    check_attention(build_attention_model(24, 20), generate_feeds(), lanes)


def test_boolean_mask_and_per_head_bias(lanes):
    g = GraphBuilder()
    query, key = g.add_input("query", [2, "q", 24]), g.add_input("key", [2, "k", 24])
    scores = g.Div(g.MatMul(query, g.Transpose(key, perm=[0, 2, 1])), 5.0)
    scores = g.Add(scores, g.add_input("bias", [2, "q", "k"]))
    weights = g.Softmax(g.Where(g.add_input("mask", ["q", "k"], bool), scores, -np.inf))
    model = g.build_model(g.MatMul(weights, g.add_input("value", [2, "k", 20])))
    series = (
        create_feeds(24, 20, create_padded_causal_mask(q, k, -np.inf) > -1) | {"bias": make_normal(2, q, k)}
        for q, k in [(1, 30), (3, 70), (21, 21), (67, 200)]
    )
    check_attention(model, series, lanes)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_static_single_query(is_grouped, lanes):
    g = GraphBuilder()
    query = g.add_input("query", [2, 3, 1, 24])
    heads = 1 if is_grouped else 3
    key, value = g.add_input("key", [2, heads, "k", 24]), g.add_input("value", [2, heads, "k", 20])
    weights = g.Softmax(g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2])))
    series = (
        {
            "query": make_normal(2, 3, 1, 24),
            "key": make_normal(2, heads, keys, 24),
            "value": make_normal(2, heads, keys, 20),
        }
        for keys in (70, 1, 600)
    )
    check_attention(g.build_model(g.MatMul(weights, value)), series, lanes)


@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_float16_model(zeroes_nan, lanes):
    def create_float16_feeds(queries):
        mask = create_padded_causal_mask(queries, 100, -np.inf)
        mask[0] = -np.inf
        return {name: x.astype(np.float16) for name, x in create_feeds(24, 20, mask).items()}

    model = build_attention_model(24, 20, zeroes_nan, np.float16)
    check_attention(model, map(create_float16_feeds, (2, 40)), lanes, tolerance=3e-3)


def test_feature_major_keys(lanes):
    g = GraphBuilder()
    scores = g.MatMul(g.add_input("query", [2, "q", 24]), g.add_input("key", [2, 24, "k"]))
    model = g.build_model(g.MatMul(g.Softmax(scores), g.add_input("value", [2, "k", 20])))
    series = (
        {"query": make_normal(2, q, 24), "key": make_normal(2, 24, k), "value": make_normal(2, k, 20)}
        for q, k in [(2, 67), (1, 3), (30, 100)]
    )
    check_attention(model, series, lanes)
