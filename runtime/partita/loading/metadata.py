"""A model's declared inputs, outputs and metadata, as onnxruntime exposes them."""

from dataclasses import dataclass, field

import onnx


@dataclass(frozen=True)
class NodeArg:
    """A model's input or output, as declared."""

    name: str
    type: str
    shape: list[int | str | None]
    proto: onnx.TypeProto = field(repr=False, compare=False)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]
