"""The early contrib and formerly experimental operators, against onnxruntime."""

import numpy as np
import pytest

import partita
from tests.support.ml import assert_node_matches, make_strings
from tests.support.nodes import make_floats, make_ints, make_normal, run_numpy

CONTRIB = {"domain": "com.microsoft", "opset": 1}
EXPERIMENTAL = {"domain": "", "opset": 8}

X, FILTERS, MATRIX = make_normal(2, 3, 6, 5), make_normal(3, 3, 2, 2), make_normal(4, 4)
MASK = (make_normal(1, 1, 6, 5) > -0.5).astype(np.int32)
WORDS = np.int32([[1, 2, 3, 4], [5, 1, 0, 0], [2, 0, 0, 0], [3, 3, 1, 0]])
EMBEDDING = make_normal(5, 1, 2, 3), make_normal(5), make_normal(6, 3)
TEXT = make_strings("one, two;;a three", "", "größe 12 abcab")
TOKENS = {"mark": 0, "mincharnum": 1, "pad_value": "#"}

CONTRIB_CASES = [
    ("SampleOp", [X], {}),
    ("ExpandDims", [TEXT, np.int32(-1)], {}),
    ("FusedConv", [X, FILTERS], {"activation": "LeakyRelu", "activation_params": [0.2]}),
    (
        "FusedConv",
        [X, FILTERS, make_normal(3), X],
        {"activation": "Clip", "activation_params": [-1.0, 2.0], "pads": [1, 1, 0, 0]},
    ),
    ("FusedGemm", [MATRIX, MATRIX], {"activation": "Softsign", "transA": 1, "alpha": 0.5}),
    *(
        (
            "FusedGemm",
            [MATRIX, MATRIX, MATRIX[0]],
            {"activation": name, "activation_alpha": 0.3, "activation_beta": 0.6},
        )
        for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")
    ),
    ("Range", [np.int16(2), np.int16(7)], {}),
    ("Range", [make_floats(3), make_floats(0), make_floats(-0.7)], {}),
    ("GatherND", [X, np.int32([[1, -1], [0, 2]])], {}),
    ("Pad", [MATRIX, make_ints(1, -1, 0, 2)[None], make_floats(7)], {}),
    ("Pad", [MATRIX, make_ints(1, 2, 3, 0)], {"mode": "reflect"}),
    ("Unique", [make_floats(3, 1, 3, 2, 1, 3)], {"outputs": 3}),
    ("ConvTransposeWithDynamicPads", [X, FILTERS, make_ints(1, 0, 2, 1)], {"strides": [2, 3]}),
    (
        "ConvTransposeWithDynamicPads",
        [X, FILTERS, make_ints(0, 1, 1, 0), make_normal(9)],
        {"group": 3},
    ),
    ("WordConvEmbedding", [WORDS, *EMBEDDING], {"conv_window_size": 2}),
    ("MurmurHash3", [TEXT], {"seed": 3, "positive": 0}),
    ("MurmurHash3", [MATRIX.T], {"seed": -1}),
    ("MurmurHash3", [make_ints(0, -1, 256, 1 << 40)], {}),
    ("MaxpoolWithMask", [X[:1, :1], MASK], {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1]}),
    ("MaxpoolWithMask", [X[:, :, 0], MASK[:, :, 0]], {"kernel_shape": [2], "strides": [2]}),
    ("Tokenizer", [TEXT], TOKENS | {"separators": [";", "[ ,]"], "mincharnum": 2}),
    ("Tokenizer", [TEXT[None]], TOKENS | {"tokenexp": r"a|ab|abc|\d+", "mark": 1}),
    ("Tokenizer", [TEXT], TOKENS | {"tokenexp": r"\w+", "mincharnum": 3}),
    ("Tokenizer", [TEXT], TOKENS | {"tokenexp": "[a-o1,]+"}),
    ("Tokenizer", [TEXT[:1]], TOKENS | {"tokenexp": "[^,]+"}),
    ("Tokenizer", [TEXT], TOKENS | {"tokenexp": "z", "mark": 1}),
    ("Tokenizer", [TEXT], TOKENS | {"tokenexp": r"[^a-c \d]+", "mincharnum": 2}),
    ("Tokenizer", [TEXT], TOKENS | {"separators": [""]}),
]
EXPERIMENTAL_CASES = [
    ("Affine", [X], {"alpha": 2.0, "beta": -1.0}),
    ("Scale", [X], {"scale": 3.0}),
    ("ScaledTanh", [X], {"alpha": 2.0, "beta": 0.5}),
    ("ParametricSoftplus", [X], {"alpha": 2.0, "beta": 200.0}),
    ("ThresholdedRelu", [X], {}),
    ("DynamicSlice", [X, make_ints(1, -3), make_ints(99, -1), make_ints(3, 2)], {}),
    ("ImageScaler", [X], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
    ("Crop", [X], {"border": [1, 2, 0, 1]}),
    ("Crop", [X], {"border": [1, 2, 0, 0], "scale": [3, 4]}),
    ("MeanVarianceNormalization", [X], {}),
    ("MeanVarianceNormalization", [X], {"across_channels": 1, "normalize_variance": 0}),
]
CASES = [
    pytest.param(op_type, inputs, domain | node, id=op_type)
    for domain, cases in ((CONTRIB, CONTRIB_CASES), (EXPERIMENTAL, EXPERIMENTAL_CASES))
    for op_type, inputs, node in cases
]


@pytest.mark.parametrize(("op_type", "inputs", "node"), CASES)
def test_matches_onnxruntime(op_type, inputs, node):
    assert_node_matches(op_type, *inputs, **node)


def test_empty_word_embeds_as_zeros():
    [result] = run_numpy("WordConvEmbedding", WORDS * 0, *EMBEDDING, **CONTRIB)
    np.testing.assert_array_equal(result, np.zeros((4, 5)))


def test_maxpool_mask_is_per_channel():
    x, mask = make_floats(1, 2, 3, 4).reshape(1, 2, 2), np.int32([[[1, 0], [1, 1]]])
    [result] = run_numpy("MaxpoolWithMask", x, mask, kernel_shape=[2], **CONTRIB)
    assert result.ravel().tolist() == [1, 4]


@pytest.mark.parametrize(
    ("op_type", "inputs", "node", "cause"),
    [
        ("FusedConv", [X, FILTERS], {"activation": "Clip"}, "needs min and max"),
        ("FusedGemm", [MATRIX, MATRIX], {"activation": "Cube"}, "'Cube' is not one of"),
        ("Range", [*make_ints(0, 5, 0)], {}, "delta is zero"),
        ("Unique", [MATRIX], {}, "rank 1"),
        ("WordConvEmbedding", [WORDS, *EMBEDDING], {"embedding_size": 4}, "weights have 5"),
        ("WordConvEmbedding", [WORDS + 5, *EMBEDDING], {}, "out of range"),
        ("MurmurHash3", [np.int8([1])], {}, "X has dtype .*; expected one of"),
        ("MaxpoolWithMask", [X, MASK[..., :2]], {"kernel_shape": [2, 2]}, "broadcast"),
        ("Tokenizer", [TEXT], TOKENS, "separators is .* and tokenexp is .*; expected exactly one"),
        ("Tokenizer", [TEXT], TOKENS | {"tokenexp": "("}, "is invalid"),
        ("ImageScaler", [X], EXPERIMENTAL | {"bias": [1.0]}, "1 values for 3 channels"),
        ("Crop", [X], EXPERIMENTAL | {"border": [0] * 4, "scale": [7, 1]}, "out of range"),
        ("Crop", [X], EXPERIMENTAL | {"border": [3, 0, 3, 0]}, "pad|negative"),
        ("ScaledTanh", [X], EXPERIMENTAL, "alpha"),
        ("Affine", [X], {"domain": "", "opset": 10}, "opset 10"),
    ],
)
def test_error_names_node_and_cause(op_type, inputs, node, cause):
    with pytest.raises(partita.PartitaError, match=f"{op_type}.*({cause})"):
        run_numpy(op_type, *inputs, **CONTRIB | node)
