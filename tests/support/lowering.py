"""Compare one node on the compiled tier with the same node on the NumPy tier."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
import pytest

import partita
from partita_compiler.frontend.tracer import Tracer
from tests.support.cpu.compiled import assert_matches_numpy
from tests.support.nodes import Feeds, build_node_model


def create_model_with_weights(
    op_type: str, *inputs: Any, constants: Collection[int] = (), symbolic: bool = False, **node: Any
) -> tuple[bytes, Feeds]:
    """Build a one-node model. `constants` lists the initializers' positions; `symbolic` makes input sizes dynamic."""
    serialized, feeds = build_node_model(op_type, *inputs, **node)
    model = onnx.load_from_string(serialized)
    for value in list(model.graph.input):
        if int(value.name[1:]) in constants:
            model.graph.input.remove(value)
            array = feeds.pop(value.name)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        elif symbolic:
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
    return model.SerializeToString(), feeds


def assert_lowered(
    op_type: str, *inputs: Any, tolerance: float = 1e-5, extra_feeds: Sequence[Feeds] = (), **node: Any
) -> None:
    """Compare both tiers. Each of `extra_feeds` overrides inputs by name for another run of the same session."""
    model, feeds = create_model_with_weights(op_type, *inputs, **node)
    feed_sets = [feeds, *(feeds | overrides for overrides in extra_feeds)]
    assert_matches_numpy(model, feed_sets, threads=(2,), tolerance=tolerance)


def assert_refused(op_type: str, *inputs: Any, message: str, **node: Any) -> None:
    """Assert that the default providers raise an error that names the operator and matches `message`."""
    model, feeds = create_model_with_weights(op_type, *inputs, **node)
    with pytest.raises(partita.PartitaError, match=f"{op_type}.*{message}"):
        partita.InferenceSession(model).run(None, feeds)


def record_traces(monkeypatch: pytest.MonkeyPatch) -> list[Any]:
    """Return a list that collects the output tensors of each specialization compiled from now on."""
    traces, trace = [], Tracer.trace_region

    def trace_and_record(self: Tracer) -> Any:
        traces.append(trace(self))
        return traces[-1]

    monkeypatch.setattr(Tracer, "trace_region", trace_and_record)
    return traces


def choose_option(rng: np.random.Generator, *options: Any) -> Any:
    return options[rng.integers(len(options))]


def generate_integers(rng: np.random.Generator, dtype: Any, *shape: int) -> np.ndarray:
    """Generate random integers over the full range of `dtype`."""
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
