"""A corrupted or oversized model returns a result or raises a PartitaError, within a memory limit and a timeout."""

import collections
import sys

import onnx
import pytest
from onnx import helper

from tests.support.isolation import find_mutant_faults, run_mutants
from tests.support.model_mutation import Mutant
from tests.support.models import make_floats, parse_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory limit needs Linux")

IMPORTS = '<domain: "local", opset_import: ["": 21, "local": 1]>'


@pytest.mark.parametrize("seeds", [range(500), pytest.param(range(500, 8000), marks=pytest.mark.full)], ids=str)
def test_mutated_models_run_or_raise(seeds):
    outcome_counts = collections.Counter()
    assert list(find_mutant_faults(seeds, outcome_counts)) == []
    assert min(outcome_counts["result"], outcome_counts["refused"]) > len(seeds) / 4  # Both outcomes are common.


def build_model(nodes, functions=""):
    model = parse_model(f"(float[n] x) => (float[m] y) {{ {nodes} }} {functions}")
    model.graph.output[0].ClearField("type")
    return model


def run_model(model):
    mutant = Mutant(model.SerializeToString(), {"x": make_floats(1, 2)}, "")
    [outcome] = run_mutants(lambda _: mutant, [None])
    return outcome


def test_harness_reports_child_exit_and_continues():
    mutant = Mutant(build_model("y = Neg(x)").SerializeToString(), {"x": make_floats(1)}, "")
    first, second = run_mutants(lambda should_exit: sys.exit(3) if should_exit else mutant, [True, False])
    assert (first, second) == ("FAULT: a hang or a signal, with exit code 3", "result")


@pytest.mark.parametrize("size", [2**33, 2**50, 2**62])
@pytest.mark.parametrize(
    "nodes",
    [
        "c = ConstantOfShape(size) y = Concat <axis = 0> (x, c)",
        "y = Tile(x, size)",
        "pads = Concat <axis = 0> (size, size) y = Pad(x, pads)",
        "y = Resize(x, , , size)",
        "s = Squeeze(size) one = Constant <value_int = 1> () y = Range(one, s, one)",
        "one = Constant <value_floats = [1.0]> () y = Expand(one, size)",
    ],
)
def test_oversized_allocation_is_rejected(nodes, size):
    outcome = run_model(build_model(f"size = Constant <value_ints = [{size}]> () {nodes}"))
    assert outcome.startswith("refused")


def build_call_chain(nesting_depth, fan_out):
    """Build `nesting_depth` functions, each of which calls the previous one `fan_out` times."""
    functions = [f"{IMPORTS} F0 (v0) => (v1) {{ v1 = Neg(v0) }}"]
    for level in range(1, nesting_depth):
        body = " ".join(f"v{i + 1} = local.F{level - 1}(v{i})" for i in range(fan_out))
        functions.append(f"{IMPORTS} F{level} (v0) => (v{fan_out}) {{ {body} }}")
    return build_model(f"y = local.F{nesting_depth - 1}(x)", " ".join(functions))


@pytest.mark.parametrize(
    ("nesting_depth", "fan_out", "expected"),
    [(63, 1, "result"), (64, 1, "nest more than 64 deep"), (40, 2, "more than 1000000 nodes")],
)
def test_function_expansion_is_limited(nesting_depth, fan_out, expected):
    assert expected in run_model(build_call_chain(nesting_depth, fan_out))


@pytest.mark.parametrize(("nesting_depth", "expected"), [(25, "result"), (200, "refused")])
def test_subgraph_nesting_is_limited(nesting_depth, expected):
    model = build_model("one = Constant <value_int = 1> ()")
    graph = model.graph
    for level in range(nesting_depth):
        node = graph.node.add(op_type="Loop", input=["one", ""], output=[graph.output[0].name])
        graph = node.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
        graph.input.extend(onnx.ValueInfoProto(name=f"{name}{level}") for name in "icv")
        graph.output.extend(onnx.ValueInfoProto(name=f"{name}{level}") for name in "cw")
        node.input.append("x")
        node.output[0] = f"w{level - 1}" if level else "y"
    graph.node.append(helper.make_node("Neg", ["x"], [f"w{nesting_depth - 1}"]))
    assert run_model(model).startswith(expected)


def test_total_folded_size_is_limited():
    """Each constant is small enough to fold, but their total size exceeds the limit."""
    negations = " ".join(f"c{i + 1} = Neg(c{i})" for i in range(500))
    start = "size = Constant <value_ints = [1000000]> () c0 = ConstantOfShape(size)"
    model = build_model(f"{start} {negations} y = Concat <axis = 0> (x, c500)")
    assert "folding constants takes more than" in run_model(model)
