"""RNN, GRU and LSTM on the compiled tier."""

from typing import Any

import numpy as np
import onnx
import pytest

import partita
from tests.support.cpu.compiled import ALL_LANES, assert_matches_numpy, create_compiled_session
from tests.support.graphs import GraphBuilder
from tests.support.nodes import Feeds

GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}
INPUT_SIZE = 5


def build_model(
    op_type: str, size: int, has_optional_inputs: bool, feeds_weights: bool = False, **attributes: Any
) -> tuple[onnx.ModelProto, list[Feeds]]:
    """Return a model and a list of feeds for it."""
    graph = GraphBuilder()
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows, order = (GATE_COUNTS[op_type] * size, slice(None, None, -1 if attributes.get("layout") else 1))
    states = ["h", "c"] if op_type == "LSTM" else ["h"]
    r = (directions, rows, size)
    operands = [graph.add_input("x", [*["t", "n"][order], INPUT_SIZE]), graph.add_weight(directions, rows, INPUT_SIZE)]
    operands.append(graph.add_input("r", r) if feeds_weights else graph.add_weight(*r, scale=0.05))
    if has_optional_inputs:
        operands += [graph.add_weight(directions, 2 * rows), graph.add_input("lengths", ["n"], np.int32)]
        operands += [graph.add_input(name, [*[directions, "n"][order], size]) for name in states]
        operands += [graph.add_weight(directions, 3 * size)] * (op_type == "LSTM")
    outputs = graph.add_node(op_type, *operands, outputs=1 + len(states), hidden_size=size, **attributes)

    def generate_feeds(steps: int, batch: int) -> Feeds:
        shapes = {"x": (*(steps, batch)[order], INPUT_SIZE), "r": r}
        shapes |= dict.fromkeys(states, (*(directions, batch)[order], size))
        feeds = {name: graph.rng.standard_normal(s, np.float32) / 8 for name, s in shapes.items()}
        feeds["lengths"] = graph.rng.integers(0, steps + 1, batch, np.int32)
        return {info.name: feeds[info.name] for info in graph.inputs}

    return graph.build_model(*outputs), [generate_feeds(*sizes) for sizes in [(7, 3), (1, 1), (12, 101), (40, 1)]]


@pytest.mark.parametrize("lanes", ALL_LANES)
def test_lstm_with_all_optional_inputs(lanes: int) -> None:
    assert_matches_numpy(*build_model("LSTM", 21, True, direction="bidirectional"), lanes)


@pytest.mark.parametrize(
    ("op_type", "size", "has_optional_inputs", "attributes"),
    [
        ("LSTM", 32, False, {}),
        ("LSTM", 1, True, {"layout": 1, "input_forget": 1, "clip": 0.5}),
        ("GRU", 40, True, {"direction": "bidirectional"}),
        ("GRU", 16, True, {"direction": "reverse", "linear_before_reset": 1, "layout": 1}),
        ("GRU", 19, False, {"direction": "bidirectional", "feeds_weights": True}),
        ("RNN", 9, True, {"activations": ["Relu"]}),
    ],
)
def test_attribute_combinations(op_type: str, size: int, has_optional_inputs: bool, attributes: dict[str, Any]) -> None:
    assert_matches_numpy(*build_model(op_type, size, has_optional_inputs, **attributes), threads=[3])


@pytest.mark.parametrize(("op_type", "direction"), [("LSTM", "forward"), ("GRU", "bidirectional")])
def test_small_batch_splits_weights_between_threads(op_type: str, direction: str) -> None:
    model, feed_sets = build_model(op_type, 330, True, direction=direction)
    assert_matches_numpy(model, [feed_sets[0], feed_sets[-1]], threads=[2, 5])


@pytest.mark.parametrize("length", [-1, 8])
def test_out_of_range_length_raises(length: int) -> None:
    model, [feeds, *_] = build_model("RNN", 9, True)
    feeds["lengths"][1] = length
    with pytest.raises(partita.PartitaError, match="sequence_lens"):
        create_compiled_session(model).run(None, feeds)
