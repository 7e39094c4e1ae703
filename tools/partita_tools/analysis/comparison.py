"""Run a model in two configurations, and find the first node at which the results diverge."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

import partita
from partita import PartitaError, SessionOptions, provider_registry
from partita.api.offline_planning import create_offline_plan
from partita.ir.graph import Node, describe_value
from partita.loading.files import read_proto
from partita.provider_registry import ProviderSpec
from partita_tools.analysis.metrics import compute_relative_error
from partita_tools.io import console
from partita_tools.io.onnxruntime_session import create_onnxruntime_session


@dataclass(frozen=True)
class RunConfiguration:
    """The providers and precision that a model runs with."""

    label: str
    providers: Sequence[ProviderSpec] | None  # None: onnxruntime.
    precision: str = "float32"

    def compute_values(
        self, model: Path, feeds: Mapping[str, Any], options: SessionOptions, *requests: list[str]
    ) -> list[dict[str, Any]]:
        """Compute the values named by each request, in a separate run that outputs only those values."""
        with console.show_activity(f"Running on {self.label}"):
            if self.providers is None:
                threads = options.intra_op_num_threads
                runs = [_run_onnxruntime(model, feeds, threads, names) for names in requests]
            else:
                options = replace(options, precision=self.precision)
                session = partita.InferenceSession(model, options, self.providers)
                runs = [session.run(names, feeds) for names in requests]
        return [dict(zip(*pair, strict=True)) for pair in zip(requests, runs, strict=True)]


def get_numpy_providers() -> list[ProviderSpec]:
    return [(provider_registry.get_reference_type().name, {"compile": False})]


def _run_onnxruntime(model: Path, feeds: Mapping[str, Any], threads: int, names: list[str]) -> list[Any]:
    proto = read_proto(model)[0]
    known = {info.name for info in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
    try:
        session = create_onnxruntime_session(proto.SerializeToString(), threads, str(model.parent))
        return session.run(names, dict(feeds))
    except Exception as error:  # onnxruntime's exceptions have no common base class.
        raise PartitaError(f"onnxruntime failed: {' '.join(str(error).split())}") from error


@dataclass(frozen=True)
class Difference:
    value: str
    node: str | None  # None for an output that no node computes.
    op_type: str | None
    error: float
    actual_type: str  # The dtype and shape.
    expected_type: str


@dataclass(frozen=True)
class Comparison:
    outputs: list[Difference]  # From ordinary runs.
    values: list[Difference]  # In node order, from runs that output every value.
    tolerance: float

    @property
    def divergences(self) -> list[Difference]:
        """The diverging values, else outputs: fetching every value prevents fusion, and hides bugs in fused code."""
        in_values, in_outputs = (
            [item for item in group if not item.error <= self.tolerance] for group in (self.values, self.outputs)
        )
        return in_values or in_outputs


def compare_configurations(
    model: Path,
    feeds: Mapping[str, Any],
    outputs: list[str],
    configurations: tuple[RunConfiguration, RunConfiguration],
    options: SessionOptions,
    tolerance: float,
) -> Comparison:
    producers = _find_producers(model, options)
    requests = outputs, list(producers) or outputs
    actual, expected = (item.compute_values(model, feeds, options, *requests) for item in configurations)

    def compare_values(left: dict[str, Any], right: dict[str, Any]) -> list[Difference]:
        return [_compute_difference(name, producers.get(name), left[name], right[name]) for name in left]

    return Comparison(compare_values(actual[0], expected[0]), compare_values(actual[1], expected[1]), tolerance)


def _find_producers(model: Path, options: SessionOptions) -> dict[str, Node]:
    """Map each value that the main graph computes to its producer, in node order."""
    plan = create_offline_plan(model, get_numpy_providers(), None, options)
    dead = {record.node for record in plan.get_placements() if record.status == "dead"}
    return {
        value.name: node
        for node in plan.model.graph.nodes
        if node.path not in dead and node.operator != "Constant"
        for value in node.outputs
        if value.name
    }


def _compute_difference(name: str, node: Node | None, actual: Any, expected: Any) -> Difference:
    types = describe_value(actual), describe_value(expected)
    error = compute_relative_error(actual, expected) if types[0] == types[1] else math.inf
    path, op_type = (node.path, node.op_type) if node else (None, None)
    return Difference(name, path, op_type, error, *types)
