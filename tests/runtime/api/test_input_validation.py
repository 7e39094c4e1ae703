"""Accepted input types, and the error messages for invalid ones."""

import numpy as np
import onnx
import pytest

import partita
from tests.support.models import CHAIN, make_floats, make_session, parse_model


def run_identity(declared, value):
    model = declared
    if isinstance(declared, str):
        model = parse_model(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}")
    return partita.InferenceSession(model).run(None, {"x": value})[0]


@pytest.mark.parametrize(
    ("declared", "value", "expected"),
    [
        ("float[n]", [1, 2.5], make_floats(1, 2.5)),
        ("float[n]", np.array([1, 2], ">f4"), make_floats(1, 2)),
        ("float[n]", make_floats(1, 2, 3)[::-2], make_floats(3, 1)),
        ("float[n]", [], make_floats()),
        ("float[]", make_floats(1), make_floats(1)),
        ("float", np.float32(2), np.array(2, np.float32)),
        ("int32", 7, np.array(7, np.int32)),
        ("uint64[n]", [2**63 + 1, 1], np.array([2**63 + 1, 1], np.uint64)),
        ("int64[n]", [2**62 + 1, 1.0], np.array([2**62 + 1, 1])),
        ("float[n]", [2**70], make_floats(2**70)),
        ("float[n, n]", np.ones((1, 2), np.float32), np.ones((1, 2), np.float32)),
        ("string[n]", np.array(["é", ""]), np.array(["é", ""], object)),
        ("string[n]", [b"a"], np.array(["a"], object)),
    ],
)
def test_valid_input_is_converted(declared, value, expected):
    np.testing.assert_array_equal(run_identity(declared, value), expected, strict=True)


@pytest.mark.parametrize(
    ("declared", "value", "message"),
    [
        ("float[n]", np.zeros(2), "float32[n] but got float64[2]; convert it to float32"),
        ("float[n]", np.zeros((1, 2), np.float32), "float32[n] but got float32[1,2]"),
        ("float[n, 3]", np.zeros((1, 2), np.float32), "float32[n,3] but got float32[1,2]"),
        ("float[n]", None, "float32[n] but got none"),
        ("float[n]", {}, "float32[n] but got dict"),
        ("float[n]", [[1], [1, 2]], "float32[n] but got sequence of 2"),
        ("int64[n]", [1.5], "values that are not representable"),
        ("int64[n]", [2**70], "values that are not representable"),
        ("int64[n]", [float("nan")], "values that are not representable"),
        ("float[n]", [1, None], "numbers but contains None"),
        ("uint8[n]", [256], "values that are not representable"),
        ("string[n]", [1], "string[n] but got int64[1]"),
        ("string[n]", np.array([1], object), "strings but contains 1"),
        ("string[n]", [b"\xff"], "not UTF-8"),
        ("seq(float[n])", make_floats(1), "seq(tensor(float)) but got float32[1]"),
        ("seq(float[n])", [np.zeros(1)], "but got float64[1]"),
    ],
)
def test_invalid_input_raises(declared, value, message):
    with pytest.raises(partita.InvalidArgument, match="input 'x' expects") as caught:
        run_identity(declared, value)
    assert message in str(caught.value)


def test_pandas_columns():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"price": [1.5, 2.0], "id": [2**62 + 1, 7], "count": [3.0, 4.0], "city": ["Łódź", None]})
    assert run_identity("double[n]", table["price"]).tolist() == [1.5, 2]
    assert run_identity("int64[n]", table["id"].astype("Int64")).tolist() == [2**62 + 1, 7]
    assert run_identity("int64[n, 2]", table[["id", "count"]]).tolist() == [[2**62 + 1, 3], [7, 4]]
    assert run_identity("string[n]", table["city"][:1].astype("category")).tolist() == ["Łódź"]
    for declared, columns, cause in [
        ("float[n]", "price", "convert it to float32"),
        ("string[n]", "city", "strings but contains (nan|None)"),
        ("float[n, 2]", ["price", "city"], "numbers but contains 'Łódź'"),
    ]:
        with pytest.raises(partita.InvalidArgument, match=cause):
            run_identity(declared, table[columns])


@pytest.mark.parametrize(
    ("options", "cause"), [({"requires_grad": True}, "detach"), ({"device": "meta"}, "on a device")]
)
def test_unreadable_torch_tensor_raises(options, cause):
    with pytest.raises(partita.InvalidArgument, match=cause):
        run_identity("float[n]", pytest.importorskip("torch").ones(2, **options))


def test_sequences_maps_and_optionals():
    assert [item.tolist() for item in run_identity("seq(float[1])", (make_floats(1), [2, 3]))] == [
        [1],
        [2, 3],
    ]
    assert run_identity("map(int64, float)", {1: 2.0}) == {1: 2.0}
    assert run_identity("optional(float[n])", make_floats(1)) == 1
    session = make_session("(optional(float[n]) x) => (optional(float[n]) y) { y = Identity(x) }")
    assert session.run(None, {}) == session.run(None, {"x": None}) == [None]


def test_negative_declared_size_is_dynamic():
    model = parse_model("(float[1] x) => (float[1] y) { y = Identity(x) }")
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", 1, [-1]))
    assert run_identity(model, make_floats(1, 2)).shape == (2,)


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {}, r"inputs \['x'\] are missing"),
        (None, {"X": make_floats(1)}, r"no input 'X'; inputs: \['x'\]"),
        (None, {"x": make_floats(1), "extra": 1, 2: 3}, "no input"),
        (None, [make_floats(1)], "input_feed has type list; expected a dict"),
        (["nope"], {"x": make_floats(1)}, r"no value 'nope'; outputs: \['y'\]"),
        ([["y"]], {"x": make_floats(1)}, "no value"),
        ({"x": make_floats(1)}, None, "list of output names"),
    ],
)
def test_invalid_run_arguments_raise(names, feeds, message):
    with pytest.raises(partita.InvalidArgument, match=message):
        make_session(CHAIN).run(names, feeds)


@pytest.mark.parametrize(("name", "dtype"), [("double", np.float64), ("int64", np.int64)])
def test_map_values_get_declared_dtype(name, dtype):
    model = parse_model(f"(map(int64, {name}) x) => ({name}[1, 2] y) {{ y = Identity(x) }}")
    attributes = {"domain": "ai.onnx.ml", "int64_vocabulary": [4, 5]}
    model.graph.node[0].CopyFrom(onnx.helper.make_node("DictVectorizer", "x", "y", **attributes))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    session = partita.InferenceSession(model)
    [y] = session.run(None, {"x": {5: 2**40 + 1}})
    assert (y.dtype, y.tolist()) == (dtype, [[0, 2**40 + 1]])
    with pytest.raises(partita.InvalidArgument, match="input 'x'"):
        session.run(None, {"x": {5: "text"}})
