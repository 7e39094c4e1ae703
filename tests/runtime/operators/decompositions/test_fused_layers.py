import numpy as np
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
from tests.support.nodes import assert_outputs_match, make_normal

X, SKIP = make_normal(2, 3, 20), make_normal(2, 3, 20, seed=1)
GAMMA, BETA, BIAS = (make_normal(20, seed=seed) for seed in range(3))
IDS, WORDS, POSITIONS = make_int32s([3, 0, 7], [1, 1, 8]), make_normal(9, 20), make_normal(6, 20)


@pytest.mark.parametrize("opset", [9, 16])
@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ([X, GAMMA], {}),
        ([X, make_normal(3, 20), make_normal(3, 20, seed=1)], {"axis": 1, "epsilon": 0.1}),
    ],
)
def test_layer_normalization_before_opset_17(opset, inputs, attributes):
    check_node("LayerNormalization", *inputs, domain="", opset=opset, outputs=3, **attributes)


@pytest.mark.parametrize(("data_dtype", "scale_dtype"), [("float16", "float32"), ("float32", "float16")])
def test_layer_normalization_before_opset_17_has_scale_dtype(data_dtype, scale_dtype):
    x, scale, bias = X.astype(data_dtype), GAMMA.astype(scale_dtype), BETA.astype(scale_dtype)
    centred = x.astype(float) - x.astype(float).mean(-1, keepdims=True)
    expected = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5) * scale + bias
    model, feeds = build_contrib_model("LayerNormalization", x, scale, bias, domain="", opset=12)
    for results in run_both_tiers(model, feeds).values():
        assert_outputs_match(results, [expected.astype(scale_dtype)], 1e-3)


@pytest.mark.parametrize("op_type", ["MemcpyFromHost", "MemcpyToHost"])
def test_memcpy_is_identity(op_type):
    assert_outputs_match(run_node(op_type, X, domain="", opset=14), [X], 0)


@pytest.mark.parametrize(("scale", "axis"), [(GAMMA, -1), (make_normal(3, 20), 1)])
def test_simplified_layer_normalization(scale, axis):
    node = {"domain": "", "opset": 14, "axis": axis, "epsilon": 0.1}
    check_node("SimplifiedLayerNormalization", X, scale, **node)
    inverse = run_node("SimplifiedLayerNormalization", X, scale, outputs=2, **node)[1]
    mean_square = (X * X).mean(tuple(range(axis % 3, 3)), keepdims=True)
    assert_outputs_match([inverse], [1 / np.sqrt(mean_square + 0.1)])


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("SkipLayerNormalization", [X, SKIP, GAMMA]),
        ("SkipLayerNormalization", [X, SKIP[0], GAMMA, BETA, BIAS]),
        ("SkipSimplifiedLayerNormalization", [X, SKIP, GAMMA]),
        ("SkipSimplifiedLayerNormalization", [X, SKIP[:1], GAMMA, BIAS]),
    ],
)
def test_skip_normalizations(op_type, inputs):
    check_node(op_type, *inputs, epsilon=0.01, outputs=4)
    check_node(op_type, *(x.astype(np.float16) for x in inputs), unranked=True, tolerance=4e-3)


@pytest.mark.parametrize(
    ("segments", "mask", "positions"),
    [
        (None, None, None),
        (IDS % 2, make_int32s([1, 1, 0], [1, 0, 0]), None),
        (IDS % 2, make_int32s([1, 1, 1], [1, 1, 0]), make_int32s([5, 2, 0])),
    ],
)
def test_embed_layer_normalization(segments, mask, positions):
    table = None if segments is None else make_normal(2, 20)
    inputs = IDS, segments, WORDS, POSITIONS, table, GAMMA, BETA, mask, positions
    check_node("EmbedLayerNormalization", *inputs, outputs=3, weights=range(2, 7))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantized_embed_layer_normalization(dtype):
    shapes = (9, 20), (6, 20), (2, 20), (20,), (20,)
    tables = [make_quantized(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    parameters = *abs(make_normal(5)) / 100, *make_quantized(5, dtype=dtype)
    inputs = IDS, IDS % 2, *tables, make_int32s([1, 1, 0], [1, 0, 0]), *parameters
    check_node("QEmbedLayerNormalization", *inputs, outputs=2, weights=range(2, 7))


@pytest.mark.parametrize("shift", [-1, 1])
def test_out_of_range_id_is_rejected(shift):
    with pytest.raises(partita.PartitaError, match="out of"):
        run_node("EmbedLayerNormalization", IDS + shift, None, WORDS, POSITIONS, None, GAMMA, BETA)


@pytest.mark.parametrize(
    ("op_type", "inputs", "node"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, BIAS], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, BIAS], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
    ],
)
def test_gelus(op_type, inputs, node):
    check_node(op_type, *inputs, **node)


@pytest.mark.parametrize(
    ("a", "b", "node"),
    [
        ((2, 3, 4), (4, 5), {"alpha": 0.5}),
        ((2, 4, 3), (2, 5, 4), {"transA": 1, "transB": 1}),
        ((6, 2, 4, 3), (4, 5), {"transA": 1, "unranked": True}),
        ((3, 6, 2, 4), (5, 6, 2, 4), {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ((4,), (5, 4), {"transA": 1, "transB": 1}),
    ],
)
def test_fused_matmul(a, b, node):
    check_node("FusedMatMul", make_normal(*a), make_normal(*b), **node)
