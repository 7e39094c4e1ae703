"""Weights, inline and external."""

import os

import numpy as np
import onnx
import pytest

import partita
from partita.execution.paging import release_pages
from partita.loading.model import load_model
from tests.support.models import make_floats, parse_model

WEIGHT = np.arange(50_000, dtype=np.float32)  # Large enough to be mapped.


def make_model(weight):
    return parse_model("(float[1] x) => (float[?] y) { y = Add(x, w) }", w=weight)


def save_model(directory, weight=WEIGHT, external=True):
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / "model.onnx"
    onnx.save(make_model(weight), path, save_as_external_data=external, location="model.data")
    return path


def assert_has_weight(session):
    for name in "y", "w":  # The second needs a new plan, which reads the weight again.
        np.testing.assert_array_equal(session.run([name], {"x": make_floats(0)})[0], WEIGHT)


def test_external_data_is_independent_of_working_directory(tmp_path, monkeypatch):
    save_model(tmp_path / "a")
    monkeypatch.chdir(tmp_path)
    assert_has_weight(partita.InferenceSession("a/model.onnx"))


def move_and_link(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))


@pytest.mark.parametrize("shared", [(), ("model.data",), ("model.onnx",), ("model.onnx", "model.data")])
def test_hugging_face_cache(shared, tmp_path):
    repository = tmp_path / "models--someone--model"
    path = save_model(repository / "snapshots" / "revision" / "onnx")
    for index, name in enumerate(["model.onnx", "model.data"]):
        blob = repository / "blobs" / f"etag{index}"
        move_and_link(path.with_name(name), blob)
        if name in shared:
            move_and_link(blob, tmp_path / "blobs" / f"0{index}" / "hash")
    assert_has_weight(partita.InferenceSession(path))


@pytest.mark.parametrize("route", ["parent", "absolute", "link"])
def test_external_data_outside_model_directory_raises(route, tmp_path):
    path = save_model(tmp_path / "model")
    outside = tmp_path / "outside.data"
    move_and_link(path.with_name("model.data"), outside)
    model = onnx.load(path, load_external_data=False)
    locations = {"parent": "../outside.data", "absolute": str(outside), "link": "model.data"}
    model.graph.initializer[0].external_data[0].value = locations[route]
    path.write_bytes(model.SerializeToString())
    with pytest.raises(partita.InvalidGraph, match="outside the model's directory"):
        partita.InferenceSession(path)


def test_missing_truncated_and_unreachable_external_data(tmp_path):
    path = save_model(tmp_path)
    with pytest.raises(partita.InvalidGraph, match="load the model by its path"):
        partita.InferenceSession(path.read_bytes())
    for length in 1000, 0:
        os.truncate(tmp_path / "model.data", length)
        with pytest.raises(partita.InvalidGraph, match=f"'w'.*truncated at {length} bytes"):
            partita.InferenceSession(path)
    (tmp_path / "model.data").unlink()
    with pytest.raises(partita.NoSuchFile, match=r"model\.data"):
        partita.InferenceSession(path)


@pytest.mark.parametrize("size", [4, len(WEIGHT)])
def test_external_data_that_is_a_git_lfs_pointer_is_named(size, tmp_path):
    path = tmp_path / "model.onnx"
    model = make_model(WEIGHT[:size])
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize {4 * size}\n"
    (tmp_path / "data").write_text(pointer)
    with pytest.raises(partita.InvalidGraph, match="Git LFS pointer"):
        partita.InferenceSession(path)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("change", ["overwrite", "truncate", "replace", "delete"])
def test_session_ignores_file_changes_after_loading(change, external, tmp_path):
    session = partita.InferenceSession(save_model(tmp_path / "old", external=external))
    save_model(tmp_path / "new", -WEIGHT, external)
    for file in list((tmp_path / "old").iterdir()):
        other = tmp_path / "new" / file.name
        if change == "overwrite":
            with file.open("r+b") as stream:
                stream.write(other.read_bytes())
        elif change == "truncate":
            os.truncate(file, 0)
        elif change == "replace":
            other.replace(file)
        else:
            file.unlink()
    assert_has_weight(session)


def test_session_ignores_proto_changes_after_loading():
    model = make_model(WEIGHT)
    session = partita.InferenceSession(model)
    model.graph.initializer[0].raw_data = bytes(WEIGHT.nbytes)
    model.graph.node[0].op_type = "Sub"
    assert_has_weight(session)


@pytest.mark.parametrize("external", [False, True])
def test_released_weight_can_be_read_again(external, tmp_path):
    weight = load_model(save_model(tmp_path, external=external)).values["w"].constant
    release_pages(weight[1000:])
    np.testing.assert_array_equal(weight, WEIGHT)
    assert not weight.flags.writeable


def test_loading_tolerates_unusable_cache_directory(tmp_path, monkeypatch):
    path = save_model(tmp_path)
    monkeypatch.setenv("PARTITA_CACHE_DIR", str(path / "below-a-file"))
    assert_has_weight(partita.InferenceSession(path))


def test_data_size_mismatch_raises():
    model = make_model(WEIGHT)
    model.graph.initializer[0].dims[0] += 1
    with pytest.raises(partita.InvalidGraph, match="tensor 'w' does not match"):
        partita.InferenceSession(model)


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializer(indices):
    model = parse_model("(float[1] x) => (float[2, 2] y) { y = Add(x, w) }")
    values = onnx.numpy_helper.from_array(make_floats(5, 7), "w")
    positions = onnx.numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, positions, [2, 2]))
    [y] = partita.InferenceSession(model).run(None, {"x": make_floats(1)})
    assert y.tolist() == [[1, 6], [8, 1]]
