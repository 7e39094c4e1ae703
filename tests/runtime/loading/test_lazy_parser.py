"""Lazy parsing defers large initializers, and produces the same tensors as a full parse."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import partita
from partita.ir import dtypes
from partita.loading.lazy_parser import open_lazy_parser
from partita.loading.model import load_model
from tests.support.models import parse_model

NUMBERS = np.arange(150_000) % 7


def make_model(*tensors):
    model = parse_model("(float[1] x) => (float[1] y) { y = Neg(x) }")
    model.graph.initializer.extend(tensors)
    return model


def load_outcome(source):
    try:
        model = load_model(source)
    except partita.PartitaError as error:
        return type(error)
    arrays = {name: v.constant for name, v in model.values.items() if v.constant is not None}
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in arrays.items()}


@pytest.fixture
def write_model(tmp_path):
    def write(data):
        (path := tmp_path / "model.onnx").write_bytes(data)
        return path

    return write


def test_weights_of_every_kind(write_model):
    kinds = [np.float32, np.bool_, dtypes.BFLOAT16, dtypes.from_onnx(TensorProto.INT4)]
    raw = [numpy_helper.from_array(NUMBERS.astype(kind), f"w{i}") for i, kind in enumerate(kinds)]
    raw[0].data_location = TensorProto.DEFAULT
    raw[0].external_data.add(key="location", value="unused")
    listed = onnx.helper.make_tensor("listed", TensorProto.INT32, NUMBERS.shape, NUMBERS.tolist())
    small = numpy_helper.from_array(NUMBERS[:9], "small")
    data = make_model(raw[0], small, *raw[1:], listed).SerializeToString()
    with open_lazy_parser(write_model(data)) as parser:
        assert parser.proto.ByteSize() < listed.ByteSize() + 1000
    assert len(load_outcome(data)) == 6
    assert load_outcome(write_model(data)) == load_outcome(data)


def test_graph_in_two_parts_is_merged(write_model):
    first, second = (numpy_helper.from_array(NUMBERS + n, f"w{n}") for n in range(2))
    rest = onnx.ModelProto(graph=onnx.GraphProto(initializer=[second]))
    data = make_model(first).SerializeToString() + rest.SerializeToString()
    assert load_outcome(write_model(data)) == load_outcome(data)
    assert list(load_outcome(data)) == ["w0", "w1"]


def test_data_of_the_wrong_length_is_rejected(write_model):
    tensor = numpy_helper.from_array(NUMBERS, "w")
    tensor.dims[0] += 1
    with pytest.raises(partita.InvalidGraph, match="tensor 'w' does not match"):
        load_model(write_model(make_model(tensor).SerializeToString()))


def test_corrupted_file_behaves_as_in_full_parse(write_model):
    weight = numpy_helper.from_array(NUMBERS[:9000], "w")
    data, rng = make_model(weight).SerializeToString(), random.Random(0)
    start = data.index(weight.raw_data)
    for offset in [*range(start), *range(start + len(weight.raw_data), len(data))]:
        changed = [data[:offset] + rng.randbytes(1) + data[offset + 1 :] for _ in range(4)]
        for damaged in (data[:offset], *changed):
            assert load_outcome(write_model(damaged)) == load_outcome(damaged), offset
