"""A pickled session carries its model as it was loaded."""

import copy
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

import partita
from tests.support.fake_providers import FakeProvider
from tests.support.models import CHAIN, NUMPY_TIER, make_floats, make_session, parse_model

LINEAR_MODEL = "(float[n, 200] x) => (float[n, 200] y) { a = MatMul(x, w) y = Add(a, b) }"
X = {"x": np.ones((1, 200), np.float32)}


def make_linear_model(scale):
    return parse_model(LINEAR_MODEL, w=scale * np.eye(200, dtype=np.float32), b=make_floats(1))


def round_trip_pickle(item, protocol=pickle.HIGHEST_PROTOCOL):
    return pickle.loads(pickle.dumps(item, protocol))


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("is_external", [False, True])
def test_pickle_is_independent_of_model_file(tmp_path, is_external, protocol):
    path = tmp_path / "model.onnx"
    onnx.save(make_linear_model(2), path, save_as_external_data=is_external, size_threshold=0)
    session = partita.InferenceSession(path)
    for file in tmp_path.iterdir():
        file.write_bytes(b"gone")
    twice = round_trip_pickle(round_trip_pickle(session, protocol), protocol)
    np.testing.assert_array_equal(twice.run(None, X)[0], 3 * X["x"])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.int4, np.bool_])
def test_weights_of_other_dtypes_round_trip(dtype):
    weight = (np.arange(70_000) % 7).astype(dtype)
    session = make_session("() => (float[n] y) { y = Cast<to = 1>(w) }", w=weight)
    np.testing.assert_array_equal(round_trip_pickle(session).run(None, {})[0], weight.astype(np.float32))


def test_session_copies_proto():
    model = make_linear_model(2)
    session = partita.InferenceSession(model)
    assert model == make_linear_model(2)
    model.CopyFrom(make_linear_model(5))
    assert copy.deepcopy(session).run(None, X)[0][0, 0] == 3


def test_archive_shares_weights_with_graph():
    model = partita.InferenceSession(make_linear_model(2).SerializeToString())._model
    [weight] = model.archive.weights.values()
    assert np.shares_memory(weight, model.values["w"].constant)
    assert len(model.archive.skeleton) < 1000


def test_tensors_in_functions_and_branches_round_trip(tmp_path):
    model = parse_model(
        """(bool c) => (float[n] y) {
            a = local.Table()
            b = If(c) <
                then_branch = t () => (float[n] p) { p = Constant<value = float[1] {0}>() },
                else_branch = e () => (float[n] q) { q = Identity(a) }>
            y = Add(a, b)
        }
        <domain: "local", opset_import: ["": 21]>
        Table () => (r) { r = Constant<value = float[1] {0}>() }"""
    )
    table = np.arange(500, dtype=np.float32)
    for body in (model.functions[0], model.graph.node[1].attribute[0].g):
        body.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(table))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, convert_attribute=True, location="data")
    saved = tmp_path / "saved.onnx"
    session = partita.InferenceSession(path, partita.SessionOptions(optimized_model_filepath=saved))
    (tmp_path / "data").unlink()
    for other in (round_trip_pickle(session), partita.InferenceSession(saved)):
        np.testing.assert_array_equal(other.run(None, {"c": np.array(True)})[0], 2 * table)


def test_options_round_trip():
    options = partita.SessionOptions(intra_op_num_threads=1, providers=[NUMPY_TIER])
    options.graph_optimization_level = partita.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_free_dimension_override_by_name("n", 2)
    assert round_trip_pickle(options) == options
    session = round_trip_pickle(partita.InferenceSession(parse_model(CHAIN), options))
    assert session.get_session_options() == options
    assert session.get_inputs()[0].shape == [2]
    assert {record.tier for record in session.placement()} == {"numpy"}


class Accelerator(FakeProvider):
    name, compiled_regions = "Accelerator", []


def test_providers_are_chosen_again(monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(partita.FallbackWarning):
        patch.setattr(Accelerator, "absence", lambda self: "unplugged")
        session = make_session(CHAIN, [Accelerator])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert round_trip_pickle(session).get_providers() == ["Accelerator", "CPUExecutionProvider"]


class Labelled(partita.InferenceSession):
    def __init__(self, label):
        super().__init__(parse_model(CHAIN))
        self.label = label


def test_subclass_keeps_its_type_and_attributes():
    session = round_trip_pickle(Labelled("mine"))
    assert (type(session), vars(session)) == (Labelled, {"label": "mine"})
    assert session.run(None, {"x": make_floats(2)}) == [4]
