"""Model sources, and the error messages for files that are not models."""

import os
import random

import numpy as np
import onnx
import pytest

import partita
from tests.support.models import CHAIN, NUMPY_TIER, make_floats, parse_model

DATA = parse_model(CHAIN, unused=np.arange(20.0)).SerializeToString()


@pytest.mark.parametrize("form", ["str", "path", "bytes", "bytearray", "memoryview", "proto"])
def test_every_source_type_loads(form, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(DATA)
    source = {
        "str": str(path),
        "path": path,
        "bytes": DATA,
        "bytearray": bytearray(DATA),
        "memoryview": memoryview(DATA),
        "proto": onnx.load(path),
    }[form]
    [y] = partita.InferenceSession(source).run(None, {"x": make_floats(-1, 2)})
    assert y.tolist() == [0, 4]


def test_missing_file(tmp_path):
    with pytest.raises(partita.NoSuchFile, match=r"absent\.onnx' does not exist") as caught:
        partita.InferenceSession(tmp_path / "absent.onnx")
    assert isinstance(caught.value, FileNotFoundError)


def test_directory_and_invalid_source_type_raise(tmp_path):
    with pytest.raises(partita.InvalidArgument, match="it is a directory"):
        partita.InferenceSession(tmp_path)
    with pytest.raises(partita.InvalidArgument, match="has type int; expected a path"):
        partita.InferenceSession(3)


def test_truncation_at_any_offset_is_reported():
    model = parse_model(CHAIN, unused=np.arange(20.0))
    del model.opset_import[1:]  # Truncation between two imports would leave a valid model.
    data = model.SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(partita.InvalidProtobuf, match=rf"truncated.*\({length} bytes\)"):
            partita.InferenceSession(data[:length])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"hello, world\n", "is not an ONNX model"),
        (b'{"graph": []}', "is not an ONNX model"),
        (b"\x93NUMPY\x01\x00", "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX model.*Git LFS"),
        (b"PK\x03\x04" + bytes(40), "not an ONNX model.*zip archive"),
        (b"<!DOCTYPE html>", "not an ONNX model.*HTML"),
    ],
)
def test_other_file_formats_are_identified(data, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(partita.InvalidProtobuf, match=message):
        partita.InferenceSession(tmp_path / "model.onnx")


def test_damaged_bytes_raise_only_partita_errors():
    rng, error_count = random.Random(0), 0
    for _ in range(600):
        data = bytearray(DATA)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            partita.InferenceSession(data, providers=[NUMPY_TIER])
        except partita.PartitaError:
            error_count += 1
    assert error_count > 100


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="pipes have no paths here")
def test_model_loads_from_pipe():
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(DATA)
    with open(reading, "rb"):
        session = partita.InferenceSession(f"/dev/fd/{reading}")
    assert session.run(None, {"x": make_floats(-1, 2)})[0].tolist() == [0, 4]
