"""Save an entire ONNX model as one Core ML package. This works on any platform."""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from partita import provider_registry
from partita.errors import InvalidArgument, UnsupportedNode
from partita.ir.graph import Graph, Node
from partita.ir.value_info import ValueInfo
from partita.provider import Declined, Region
from partita_coreml import tensor_types
from partita_coreml.conversion.package import save_package
from partita_coreml.conversion.specialization import Specialization, find_specialized_values
from partita_coreml.provider import CoreMLProvider

PRECISIONS = ("float32", "float16")


class NotExportable(UnsupportedNode):
    """Some nodes cannot be part of an ML Program. `refusals` has the reason for each."""

    def __init__(self, refusals: Mapping[Node, str]) -> None:
        self.refusals = refusals
        descriptions = [f"{node.operator} '{node.origin or node.path}': {reason}" for node, reason in refusals.items()]
        super().__init__(f"the model cannot be exported. {'; '.join(descriptions)}")


@dataclass(frozen=True)
class Feature:
    """An input or output of the package."""

    role: str
    onnx_name: str
    name: str
    dtype: str
    shape: tuple[int, ...]


def export_model(
    graph: Graph,
    onnx_output_names: Sequence[str],
    destination: Path,
    precision: str = "float32",
    overwrite: bool = False,
) -> list[Feature]:
    """Save `graph`, which is simplified and has static input shapes, at `destination`."""
    if precision not in PRECISIONS:
        raise InvalidArgument(f"precision is {precision!r}; expected one of {PRECISIONS}")
    _check_destination(destination, overwrite)
    specialization = _specialize_graph(graph)
    inputs = [(v.name, v) for v in graph.inputs if v in specialization.inputs or v in specialization.outputs]
    outputs = list(zip(onnx_output_names, graph.outputs, strict=True))
    if not inputs:
        raise InvalidArgument("no output depends on the values of an input; Core ML requires at least one input")
    for name, value in inputs + outputs:
        info = specialization.get_info(value)
        reason = "it is empty" if 0 in info.dims else tensor_types.get_tensor_refusal(name, info)
        if reason:
            raise InvalidArgument(f"'{name}' cannot be an input or output in Core ML: {reason}")

    names = _create_identifiers(name for name, _ in inputs + outputs)
    named_values = [(name, value) for name, (_, value) in zip(names, inputs + outputs, strict=True)]
    with tempfile.TemporaryDirectory(prefix=".partita-", dir=destination.parent) as temporary_directory:
        package = Path(temporary_directory, "model.mlpackage")
        try:
            input_names, output_names = save_package(
                specialization, dict(named_values[: len(inputs)]), dict(named_values[len(inputs) :]), precision, package
            )
        except Declined as declined:
            raise NotExportable(dict.fromkeys(declined.nodes, str(declined))) from declined
        _check_destination(destination, overwrite)  # Conversion can take minutes, so check again.
        if os.path.lexists(destination):
            destination.rename(Path(temporary_directory, "replaced"))
        package.rename(destination)
    return [
        _describe_feature(role, onnx_name, name, specialization.get_info(value))
        for role, values, saved_names in (("input", inputs, input_names), ("output", outputs, output_names))
        for (onnx_name, value), name in zip(values, saved_names, strict=True)
    ]


def _describe_feature(role: str, onnx_name: str, name: str, info: ValueInfo) -> Feature:
    dtype, shape = tensor_types.get_feature_dtype(info), tensor_types.get_program_shape(info.dims)
    return Feature(role, onnx_name, name, dtype.name, shape)


def _check_destination(path: Path, overwrite: bool) -> None:
    if path.suffix != ".mlpackage":
        raise InvalidArgument(f"the output path is '{path}'; expected a name that ends in .mlpackage")
    if not path.parent.is_dir():
        raise InvalidArgument(f"the output directory '{path.parent}' does not exist")
    if os.path.lexists(path) and not overwrite:
        raise InvalidArgument(f"'{path}' exists; pass --overwrite to replace it")
    if path.is_dir() and any(path.iterdir()) and not (path / "Manifest.json").is_file():
        raise InvalidArgument(f"'{path}' is a directory without a Core ML package, so it is not replaced")


def _specialize_graph(graph: Graph) -> Specialization:
    provider, reference = CoreMLProvider(), provider_registry.get_reference_type()()
    refusals = {node: reason for node in graph.nodes if (reason := provider.refusal(node))}
    for value, node in find_specialized_values(graph.nodes).items():
        if value in graph.inputs:
            refusals.setdefault(node, f"the input '{value.name}' would have to be a constant")
    if refusals:
        raise NotExportable(refusals)
    region = Region(graph.nodes, graph.inputs, graph.outputs, provider, reference)
    try:
        return Specialization(region, {value: value.info for value in graph.inputs})
    except Declined as declined:
        raise NotExportable(dict.fromkeys(declined.nodes, str(declined))) from declined


def _create_identifiers(names: Iterable[str]) -> list[str]:
    """Convert `names` to unique, valid Core ML identifiers, changing them as little as possible."""
    identifiers: dict[str, None] = {}
    for name in names:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
        stem = stem if stem[:1].isalpha() else f"value_{stem}".rstrip("_")
        candidate, count = stem, 1
        while candidate in identifiers:
            count += 1
            candidate = f"{stem}_{count}"
        identifiers[candidate] = None
    return list(identifiers)
