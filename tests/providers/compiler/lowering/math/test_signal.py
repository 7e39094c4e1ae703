"""MelWeightMatrix and ReverseSequence on the compiled tier."""

import numpy as np
import pytest

import partita
from tests.support.cpu.compiled import assert_matches_numpy, create_compiled_session
from tests.support.graphs import GraphBuilder
from tests.support.nodes import Feeds


def test_mel_weight_matrix() -> None:
    graph = GraphBuilder()
    dtypes = {"bands": "i8", "length": "i8", "rate": "i8", "low": "f4", "high": "f4"}
    model = graph.build_model(graph.MelWeightMatrix(*(graph.add_input(name, [], dtypes[name]) for name in dtypes)))

    def make_feeds(*numbers: int) -> Feeds:
        return {name: np.array(n, dtypes[name]) for name, n in zip(dtypes, numbers, strict=True)}

    feed_sets = [make_feeds(80, 400, 16000, 0, 8000), make_feeds(9, 15, 8000, 300, 3000), make_feeds(1, 2, 9, 1, 1)]
    assert_matches_numpy(model, feed_sets, threads=[2], tolerance=1e-6)
    with pytest.raises(partita.PartitaError, match="spectrum"):
        create_compiled_session(model).run(None, make_feeds(8, 16, 100, 0, 90))


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(time_axis: int) -> None:
    graph = GraphBuilder()
    x, lengths = graph.add_input("x", ["a", "b", 19]), graph.add_input("lengths", ["n"], np.int64)
    model = graph.build_model(graph.ReverseSequence(x, lengths, time_axis=time_axis, batch_axis=1 - time_axis))
    data = graph.rng.standard_normal((4, 4, 19), np.float32)
    assert_matches_numpy(model, [{"x": data, "lengths": np.array([4, 0, 1, 3])}], threads=[1])
    for invalid_length in (-1, 5):
        with pytest.raises(partita.PartitaError, match="sequence_lens"):
            create_compiled_session(model).run(None, {"x": data, "lengths": np.array([4, invalid_length, 1, 3])})
