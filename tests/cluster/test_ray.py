"""Ray's workers match a single process."""

import os
import time

import numpy as np
import pyarrow.parquet
import pytest

import partita
from partita.ray import Predictor
from tests.support.graphs import GraphBuilder

ROWS, BATCH = 2048, 64
X = np.random.default_rng(1).normal(size=(ROWS, 128)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    g = GraphBuilder()
    hidden = g.Relu(g.MatMul(g.add_input("x", ["n", 128]), g.add_weight(128, 256, scale=0.1)))
    return g.build_model(y=g.Softmax(g.MatMul(hidden, g.add_weight(256, 10, scale=0.1)))).SerializeToString()


def run_single_process(model):
    session = partita.InferenceSession(model)
    return np.concatenate([session.run(None, {"x": x})[0] for x in np.split(X, ROWS // BATCH)])


@pytest.mark.parametrize("kills", [False, True], ids=["no failure", "one worker is killed"])
def test_two_workers_match_single_process(ray, model, tmp_path, kills):
    class TrackedPredictor(Predictor):  # Local, so that Ray sends its code to the workers.
        def __call__(self, batch):
            (tmp_path / f"worker-{os.getpid()}").touch()
            for _ in range(300):  # Wait for the second worker, so that the first does not process every batch.
                if len(list(tmp_path.glob("worker-*"))) > 1:
                    break
                time.sleep(0.1)
            if kills and ROWS // 2 in batch["id"] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), 9)
            threads = self.session.get_session_options().intra_op_num_threads
            return super().__call__(batch) | {"threads": np.full(len(batch["id"]), threads)}

    rows = [{"id": number, "x": x} for number, x in enumerate(X)]
    dataset = ray.data.from_items(rows, override_num_blocks=ROWS // BATCH).map_batches(
        TrackedPredictor,
        fn_constructor_args=(model,),
        batch_size=BATCH,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=1,
    )
    results = sorted(dataset.take_all(), key=lambda row: row["id"])
    assert [row["id"] for row in results] == list(range(ROWS))
    np.testing.assert_array_equal([row["y"] for row in results], run_single_process(model))
    assert {row["threads"] for row in results} == {1}
    assert len(list(tmp_path.glob("worker-*"))) >= 2
    assert (tmp_path / "killed").exists() == kills


def test_parquet_list_column(ray, model, tmp_path):
    table = pyarrow.table({"id": range(BATCH), "features": list(X[:BATCH])})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    dataset = ray.data.read_parquet(str(tmp_path), override_num_blocks=1).map_batches(
        Predictor,
        fn_constructor_args=(model,),
        fn_constructor_kwargs={"inputs": {"x": "features"}, "keep": ["id"]},
        batch_size=BATCH,
        compute=ray.data.ActorPoolStrategy(size=1),
        num_cpus=1,
    )
    np.testing.assert_array_equal(dataset.take_batch(BATCH)["y"], run_single_process(model)[:BATCH])


def test_session_is_serialized_to_remote_task(ray, model):
    task = ray.remote(lambda session, x: session.run(None, {"x": x})[0])
    actual = ray.get(task.remote(ray.put(partita.InferenceSession(model)), X[:BATCH]))
    np.testing.assert_array_equal(actual, run_single_process(model)[:BATCH])
