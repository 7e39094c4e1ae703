import numpy as np
import onnx
import pytest

import partita
from tests.support.decompositions import (
    build_contrib_model,
    check_node,
    make_int32s,
    make_quantized,
    run_both_tiers,
    run_node,
)
from tests.support.nodes import assert_outputs_match, create_onnxruntime_session, make_normal

STANDARD = {"domain": "", "opset": 24}
Q, K, V = make_normal(2, 3, 16), make_normal(2, 5, 16, seed=1), make_normal(2, 5, 24)
X, WEIGHTS, BIAS = make_normal(2, 5, 12), make_normal(12, 48) / 3, make_normal(48)
KEY_MASK = make_int32s([1, 1, 1, 0, 0], [0, 0, 1, 1, 1])

MASKS = {
    "none": None,
    "ends": make_int32s(5, 2),
    "ends and starts": make_int32s(5, 4, 1, 2),
    "ends and offsets": make_int32s(5, 2, 0, 5, 10, 0, 5, 10),
    "keys": KEY_MASK,
    "queries and keys": (make_normal(2, 5, 5) > -0.5).astype(np.int32),
}
# A row whose keys are all padding has -10000 added to every score, which leaves three decimals.
MASKED_ROW_TOLERANCE = 2e-3


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_masks(mask, unidirectional):
    node = {"num_heads": 2, "unidirectional": unidirectional, "weights": [1, 2]}
    tolerance = MASKED_ROW_TOLERANCE if unidirectional else 2e-5
    check_node("Attention", X, WEIGHTS, BIAS, MASKS[mask], tolerance=tolerance, **node)


def test_square_mask_uses_current_rows():
    square = (make_normal(2, 1, 9, 9) > -0.5).astype(np.int32)
    past, node = make_normal(2, 2, 2, 2, 8), {"num_heads": 2, "outputs": 2}
    assert_outputs_match(
        run_node("Attention", X, WEIGHTS, BIAS, square, past, **node),
        run_node("Attention", X, WEIGHTS, BIAS, square[:, 0, 2:7, :7], past, **node),
    )


def test_attention_with_past():
    mask, past = np.pad(KEY_MASK, [(0, 0), (3, 0)], constant_values=1), make_normal(2, 2, 2, 3, 8)
    check_node("Attention", X, WEIGHTS, BIAS, mask, past, num_heads=2, unidirectional=1, outputs=2)


def test_attention_with_wider_values_and_bias():
    node = {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 32], "scale": 0.2, "mask_filter_value": -2.0}
    check_node(
        "Attention",
        X,
        WEIGHTS,
        BIAS,
        KEY_MASK,
        None,
        make_normal(1, 2, 5, 5),
        unranked=True,
        **node,
    )


@pytest.mark.parametrize("per_column", [(), (48,)])
def test_quantized_attention(per_column):
    weights, zero = make_quantized(12, 48) // 2, make_quantized(*per_column) // 2
    scales = np.float32(0.01), (abs(make_normal(*per_column)) / 200).astype(np.float32)
    inputs = (
        make_quantized(2, 5, 12),
        weights,
        BIAS,
        *scales,
        make_int32s(8, 6),
        np.uint8(120),
        zero,
    )
    node = {"num_heads": 2, "unidirectional": 1, "outputs": 2, "weights": [1, 2, 4, 7]}
    check_node("QAttention", *inputs, make_normal(2, 2, 2, 3, 8), **node)


@pytest.mark.parametrize(
    ("inputs", "node"),
    [
        ([Q, K, V, make_normal(56), KEY_MASK, make_normal(2, 1, 3, 5)], {"scale": 0.4}),
        ([Q, K, V, None, make_int32s(5, 2)], {"unranked": True}),
        ([Q, make_normal(2, 2, 5, 8), make_normal(2, 2, 5, 8, seed=1), make_normal(48)], {}),
        ([K, K, V], {"unidirectional": 1}),
        ([Q, K, V], {"unidirectional": 1}),
        ([Q[:, :1], K, V], {"unidirectional": 1}),
        (
            [
                Q,
                Q,
                -Q,
                make_normal(48),
                None,
                None,
                make_normal(2, 2, 4, 8),
                make_normal(2, 2, 4, 8, seed=1),
            ],
            {"unidirectional": 1, "outputs": 3},
        ),
    ],
)
def test_multi_head_attention(inputs, node):
    check_node("MultiHeadAttention", *inputs, num_heads=2, **node)


def test_scores_output():
    model, feeds = build_contrib_model("MultiHeadAttention", Q, K, -K, None, KEY_MASK, num_heads=2, outputs=4)
    proto = onnx.load_from_string(model)
    proto.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # Not inferred.
    expected = create_onnxruntime_session(proto.SerializeToString()).run(None, feeds)
    for actual in run_both_tiers(model, feeds).values():
        assert_outputs_match(actual, expected)


def test_packed_layouts_equal_separate_inputs():
    """onnxruntime runs these on a GPU only."""
    parts = [make_normal(2, 5, 16, seed=seed) for seed in range(3)]
    packed = np.stack([part.reshape(2, 5, 2, 8) for part in parts], 3)
    expected = run_node("MultiHeadAttention", *parts, BIAS, num_heads=2)
    assert_outputs_match(run_node("MultiHeadAttention", packed, None, None, BIAS, num_heads=2), expected)
    pair = packed[:, :, :, 1:]
    assert_outputs_match(run_node("MultiHeadAttention", parts[0], pair, None, BIAS, num_heads=2), expected)


@pytest.mark.parametrize(
    ("extra", "node"),
    [
        ([], {"is_causal": 1, "softcap": 2.0}),
        ([make_normal(3, 5)], {"scale": 0.5, "unranked": True}),
        ([make_normal(2, 1, 3, 5) > -1], {}),
        ([None, make_normal(2, 2, 4, 8), make_normal(2, 2, 4, 12)], {"outputs": 4}),
        ([None, None, None, np.array([5, 3])], {"is_causal": 1}),
    ],
)
def test_standard_attention(extra, node):
    check_node(
        "Attention",
        make_normal(2, 3, 32),
        K,
        V,
        *extra,
        q_num_heads=4,
        kv_num_heads=2,
        **STANDARD,
        **node,
    )


def test_fully_masked_query_is_zero_and_nan_propagates():
    query, key = make_normal(1, 2, 3, 8), make_normal(1, 1, 4, 8)
    query[0, 0, 2, 0] = np.nan
    mask = np.array([[False] * 4, [True] * 4, [True] * 4])
    model, feeds = build_contrib_model("Attention", query, key, key, mask, **STANDARD)
    for [output] in run_both_tiers(model, feeds).values():
        assert not output[:, :, 0].any()
        assert np.isnan(output).any(-1).tolist() == [[[False, False, True], [False] * 3]]


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "pairs", "node"),
    [
        ((2, 3, 32), 4, {"num_heads": 4}),
        ((2, 4, 3, 8), 4, {"unranked": True}),
        ((2, 3, 32), 2, {"num_heads": 4, "rotary_embedding_dim": 4, "unranked": True}),
    ],
)
def test_rotary_embeddings(shape, pairs, node, interleaved):
    x, cos, sin = make_normal(*shape), make_normal(9, pairs), make_normal(9, pairs, seed=1)
    positions, node = np.array([[0, 1, 2], [8, 3, 5]]), {**node, "interleaved": interleaved}
    check_node("RotaryEmbedding", x, positions, cos, sin, **node)
    check_node("RotaryEmbedding", x, cos, sin, positions, **STANDARD, **node)


def test_rotary_embedding_with_start_position():
    check_node(
        "RotaryEmbedding",
        make_normal(2, 3, 32),
        np.array([4]),
        make_normal(9, 4),
        make_normal(9, 4, seed=1),
    )


ANGLES = make_normal(9, 4)


@pytest.mark.parametrize(
    ("op_type", "inputs", "node", "cause"),
    [
        ("Attention", [X, WEIGHTS, BIAS], {"num_heads": 5}, "do not divide into 5 heads"),
        ("Attention", [X, WEIGHTS, BIAS], {"num_heads": 2, "do_rotary": 1}, "do_rotary is not"),
        ("Attention", [X, WEIGHTS, BIAS], {"num_heads": 2, "colour": 1}, "colour"),
        ("Attention", [X, WEIGHTS, BIAS, make_int32s(1, 2, 3)], {"num_heads": 2}, "cannot reshape"),
        ("Attention", [Q, K, V], STANDARD, "q_num_heads must be positive"),
        ("MultiHeadAttention", [Q, K, V, *[None] * 3, Q], {"num_heads": 2}, "given together"),
        ("RotaryEmbedding", [Q, np.array([7]), ANGLES, ANGLES], {}, "out of"),
        ("RotaryEmbedding", [Q, np.array([-1]), ANGLES, ANGLES], {}, "out of"),
        ("RotaryEmbedding", [Q, np.array([0]), ANGLES, ANGLES], {"num_heads": 4}, "more angles"),
    ],
)
def test_invalid_or_unsupported(op_type, inputs, node, cause):
    with pytest.raises(partita.PartitaError, match=cause):
        run_node(op_type, *inputs, **node)
