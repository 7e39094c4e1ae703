"""Preprocessing, encoders and maps, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import partita
from tests.support.ml import ML, assert_model_matches, assert_node_matches, make_strings
from tests.support.nodes import build_node_model, make_floats, make_ints, make_normal, run_numpy

X = make_normal(4, 3)
COUNTS = make_ints(0, 1, 2, 3, 0, 0, 0, 0, -2).reshape(3, 3)
WITH_NANS = np.where(X > 0, np.float32(np.nan), X)
WORDS = make_strings("b", "zz", "a", "é").reshape(2, 2)
CATEGORIES = {"cats_strings": ["a", "b", "é", "a"], "cats_int64s": [1, 2, 2, 3]}

CASES = [
    ("Scaler", [X], {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, -1.0]}),
    ("Scaler", [COUNTS], {"offset": [0.5], "scale": [2.0]}),
    ("Scaler", [X[0].astype(np.float64) + 1e8], {"offset": [1e8], "scale": [2.0]}),
    *(("Normalizer", [x], {"norm": n}) for x in (X[0], COUNTS) for n in ("MAX", "L1", "L2")),
    ("Binarizer", [X], {"threshold": 0.25}),
    (
        "Imputer",
        [WITH_NANS],
        {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan},
    ),
    ("Imputer", [COUNTS], {"imputed_value_int64s": [9]}),
    ("ArrayFeatureExtractor", [make_normal(2, 3, 4), make_ints(3, 0)], {}),
    ("ArrayFeatureExtractor", [WORDS.ravel(), make_ints(2, 2, 0)[:, None]], {}),
    ("FeatureVectorizer", [X, X, make_normal(4, 2, 2)], {"inputdimensions": [2, 5, 4]}),
    ("FeatureVectorizer", [make_ints(1, 2)], {"inputdimensions": [2]}),
    ("CategoryMapper", [WORDS], CATEGORIES),
    ("CategoryMapper", [COUNTS], {**CATEGORIES, "default_string": "?"}),
    ("LabelEncoder", [WORDS], {"classes_strings": ["a", "b"], "default_int64": 9}),
    ("LabelEncoder", [COUNTS], {"classes_strings": ["a", "b"]}),
    ("LabelEncoder", [WORDS], {"opset": 2, "keys_strings": ["a"], "values_floats": [0.5]}),
    ("LabelEncoder", [COUNTS], {"opset": 2, "keys_int64s": [3, 3], "values_strings": ["x", "y"]}),
    (
        "LabelEncoder",
        [WITH_NANS],
        {"opset": 4, "keys_floats": [np.nan, 1.0], "values_int64s": [4, 5]},
    ),
    (
        "LabelEncoder",
        [COUNTS],
        {
            "opset": 4,
            "keys_tensor": numpy_helper.from_array(make_ints(2, 0)),
            "values_tensor": numpy_helper.from_array(np.array([0.1, 0.2])),
            "default_tensor": numpy_helper.from_array(np.array([0.3])),
        },
    ),
    ("OneHotEncoder", [WORDS], {"cats_strings": ["é", "a", "b"]}),
    ("OneHotEncoder", [make_floats(1.5, 2, -2)], {"cats_int64s": [2, 1, -2], "zeros": 0}),
    ("ZipMap", [X], {"classlabels_strings": ["c", "a", "b"]}),
    ("ZipMap", [X[0]], {"classlabels_int64s": [9, -1, 4]}),
]


@pytest.mark.parametrize(("op_type", "inputs", "node"), CASES, ids=[case[0] for case in CASES])
def test_matches_onnxruntime(op_type, inputs, node):
    assert_node_matches(op_type, *inputs, **ML | node)


def make_map_type(key, value):
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))


def build_model(op_type, input_type, **attributes):
    node = helper.make_node(op_type, ["x"], ["y"], domain=ML["domain"], **attributes)
    inputs, outputs = [helper.make_value_info("x", input_type)], [onnx.ValueInfoProto(name="y")]
    imports = [helper.make_opsetid(ML["domain"], 1), helper.make_opsetid("", 21)]
    graph = helper.make_graph([node], op_type, inputs, outputs)
    return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()


@pytest.mark.parametrize(
    ("op_type", "x", "attributes"),
    [
        ("DictVectorizer", {"b": 1.5, "q": 2.0}, {"string_vocabulary": ["b", "a", "b"]}),
        ("DictVectorizer", {"a": 3}, {"string_vocabulary": ["b", "a"]}),
        ("DictVectorizer", {4: 0.5}, {"int64_vocabulary": [7, 4]}),
        *(
            ("CastMap", {3: 1.5, 1: -2.75, 9: 4.0}, {"cast_to": to, "map_form": form, "max_map": 4})
            for to in ("TO_FLOAT", "TO_INT64", "TO_STRING")
            for form in ("DENSE", "SPARSE")
        ),
    ],
)
def test_maps_match_onnxruntime(op_type, x, attributes):
    key = TensorProto.STRING if isinstance(min(x), str) else TensorProto.INT64
    assert_model_matches(build_model(op_type, make_map_type(key, TensorProto.FLOAT), **attributes), {"x": x})


@pytest.mark.parametrize(
    ("op_type", "attributes", "expected"),
    [
        ("DictVectorizer", {"int64_vocabulary": [2, 1]}, [["12", ""]]),
        ("CastMap", {"cast_to": "TO_INT64"}, [[-3, 12]]),
        ("CastMap", {"map_form": "SPARSE", "max_map": 3}, [[-3, 0, 12]]),
    ],
)
def test_maps_of_strings(op_type, attributes, expected):
    """onnxruntime cannot be fed these from Python."""
    model = build_model(op_type, make_map_type(TensorProto.INT64, TensorProto.STRING), **attributes)
    assert partita.InferenceSession(model).run(None, {"x": {2: "12", 0: "-3"}})[0].tolist() == expected


def test_dynamic_width_does_not_broadcast():
    any_matrix = helper.make_tensor_type_proto(TensorProto.FLOAT, [None, None])
    model = build_model("Scaler", any_matrix, offset=[1.0, 2.0, 3.0], scale=[1.0, 1.0, 1.0])
    assert_model_matches(model, {"x": X})
    with pytest.raises(partita.PartitaError, match="Scaler"):
        partita.InferenceSession(model).run(None, {"x": X[:, :1]})


INVALID = [
    ("Scaler", [X], {"offset": [1.0, 2.0]}, "3 features but offset is for 2"),
    ("Normalizer", [X], {"norm": "L3"}, "'L3' is not one of"),
    ("Imputer", [X], {"imputed_value_int64s": [1]}, "imputed_value_int64s does not match the input dtype float32"),
    ("ArrayFeatureExtractor", [X, make_ints(3)], {}, "index 3 is out of range"),
    ("FeatureVectorizer", [X], {"inputdimensions": [1, 2]}, "inputdimensions has 2 values; expected 1"),
    ("CategoryMapper", [WORDS], {**CATEGORIES, "cats_int64s": [1]}, "4 keys but 1 values"),
    ("LabelEncoder", [X], {"opset": 2, "keys_strings": ["a"]}, "values must be given once"),
    ("OneHotEncoder", [WORDS], {"cats_strings": ["b"], "zeros": 0}, "'zz' is not among"),
    ("OneHotEncoder", [X], {"cats_strings": ["b"]}, "keys are string but the input is float32"),
    ("ZipMap", [X], {"classlabels_int64s": [1, 2]}, r"expected \[2\] or \[N, 2\], one score per label"),
]


@pytest.mark.parametrize(("op_type", "inputs", "node", "cause"), INVALID)
def test_error_names_node_and_cause(op_type, inputs, node, cause):
    with pytest.raises(partita.PartitaError, match=f"{op_type}.*{cause}"):
        run_numpy(op_type, *inputs, **ML | node)


@pytest.mark.parametrize("shape", [(3,), (1, 3), (600, 3)])
@pytest.mark.parametrize("labels", [[1, 4, 8], [8, 1, 4]])
def test_zip_map_row_counts(shape, labels):
    x = np.random.default_rng(0).random(shape, np.float32)
    model, feeds = build_node_model("ZipMap", x, classlabels_int64s=labels, **ML)
    [maps] = partita.InferenceSession(model).run(None, feeds)
    expected = [sorted(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]
    assert [list(row.items()) for row in maps] == expected


def test_repeated_map_outputs_do_not_alias():
    model, feeds = build_node_model("ZipMap", np.ones((2, 1), "f4"), classlabels_int64s=[7], **ML)
    session = partita.InferenceSession(model)
    first, second = session.run([session.get_outputs()[0].name] * 2, feeds)
    first[0].clear()
    assert second == [{7: 1.0}] * 2
