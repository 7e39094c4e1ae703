"""Sessions in a server: concurrent calls, arbitrary array types and unusual paths."""

import gc
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import partita
from partita_cpu.kernels.microkernels import packing
from partita_cpu.runtime.memory import Workspace
from tests.support import tiny_models
from tests.support.cpu.compiled import assert_all_compiled, create_compiled_session
from tests.support.graphs import GraphBuilder
from tests.support.nodes import assert_outputs_match, make_normal


@pytest.mark.parametrize("run_count", [100, pytest.param(2000, marks=pytest.mark.full)])
def test_concurrent_runs_are_bit_identical_to_sequential_runs(run_count):
    model, make_feeds = tiny_models.build_bert(layer_count=1)
    feed_sets = [make_feeds(1 + n % 3, 1 + n, seed=n) for n in range(60)]
    session = create_compiled_session(model, threads=2)
    expected = [session.run(None, inputs)[0] for inputs in feed_sets]

    def count_mismatches(seed):
        indices = np.random.default_rng(seed).integers(len(feed_sets), size=run_count)
        return sum(not np.array_equal(session.run(None, feed_sets[n])[0], expected[n]) for n in indices)

    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(count_mismatches, range(8))) == [0] * 8
    assert_all_compiled(session)


def build_dense_layer():
    g = GraphBuilder()
    return g.build_model(g.Relu(g.MatMul(g.add_input("x", ["n", 20]), g.add_weight(20, 30))))


def test_workspace_shrinks_after_one_large_input():
    g = GraphBuilder()
    wide = g.Relu(g.MatMul(g.add_input("x", ["n", 20]), g.add_weight(20, 1000)))
    session = create_compiled_session(g.build_model(g.MatMul(wide, g.add_weight(1000, 20))))

    def measure_workspace_bytes(rows, run_count):
        for _ in range(run_count):
            session.run(None, {"x": make_normal(rows, 20)})
        gc.collect()
        return sum(item.capacity_bytes for item in gc.get_objects() if type(item) is Workspace)

    initial_bytes = measure_workspace_bytes(50, 3)
    assert measure_workspace_bytes(20_000, 1) > initial_bytes + 50e6
    assert measure_workspace_bytes(50, 20) < initial_bytes + 10e6


def make_unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def make_record_field(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


INPUT_CONVERSIONS = {
    "list": np.ndarray.tolist,
    "list of rows": list,
    "Fortran order": np.asfortranarray,
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "unaligned": make_unaligned,
    "field of records": make_record_field,
    "reversed": lambda x: x[::-1].copy()[::-1],
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "subclass": np.ma.array,
    "memoryview": memoryview,
    "pandas": lambda x: pytest.importorskip("pandas").DataFrame(x),
    "torch": lambda x: pytest.importorskip("torch").from_numpy(x.T.copy()).T,
}


@pytest.mark.parametrize("form", INPUT_CONVERSIONS)
def test_input_container_and_layout_do_not_affect_result(form):
    session, x = create_compiled_session(build_dense_layer()), make_normal(20, 20)
    for _ in range(3):  # By the third call the fast path skips most checks.
        expected = session.run(None, {"x": x})
    for _ in range(3):
        assert_outputs_match(session.run(None, {"x": INPUT_CONVERSIONS[form](x)}), expected, 0)


def test_paths_may_contain_spaces_and_non_ascii_characters(tmp_path, monkeypatch):
    directory, feeds = tmp_path / "мои модели 模型 %s", {"x": make_normal(2, 20)}
    directory.mkdir()
    monkeypatch.setenv("PARTITA_CACHE_DIR", str(directory / "ذاكرة cache"))
    path = directory / "modèle 1.onnx"
    onnx.save(build_dense_layer(), path, save_as_external_data=True, location="重み 1.data")
    assert (directory / "重み 1.data").stat().st_size == 2400
    expected = create_compiled_session(build_dense_layer()).run(None, feeds)
    assert_outputs_match(create_compiled_session(str(path)).run(None, feeds), expected, 0)


@pytest.mark.parametrize("location", ["a\0b", "x" * 5000, "loop", ".", ""], ids=lambda s: repr(s[:4]))
def test_invalid_external_data_location_is_rejected(location, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(build_dense_layer(), path, save_as_external_data=True, location="data")
    (tmp_path / "loop").symlink_to("loop")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises((partita.InvalidGraph, partita.NoSuchFile)):
        partita.InferenceSession(path)


def test_shared_slab_is_freed_with_last_packed_weight():
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        pytest.skip("there are no slabs without huge pages")

    def pack_two_weights():
        return [packing.pack_panels(make_normal(1, 256, 256), 16, np.dtype(np.float32)) for _ in range(2)]

    with ThreadPoolExecutor(1) as executor:  # A new thread has its own slab.
        first, second = executor.submit(pack_two_weights).result()
        assert first.base is second.base and not np.shares_memory(first, second)
        slab = weakref.ref(first.base)
        del first, second
        executor.submit(gc.collect).result()
        assert slab() is None
