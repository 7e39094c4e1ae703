"""A loaded model. It is immutable: every plan is built from a copy of its graph."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import onnx

from partita.errors import InvalidArgument
from partita.ir import dtypes
from partita.ir.graph import Graph, Value
from partita.loading.archive import Archive, iter_function_tensors
from partita.loading.files import ModelSource, read_proto
from partita.loading.lazy_parser import open_lazy_parser
from partita.loading.metadata import ModelMetadata, NodeArg
from partita.loading.reader import GraphReader, is_static, normalize_domain, read_opsets
from partita.loading.weights import WeightStore

if TYPE_CHECKING:
    from partita.custom_ops.library import CustomOpLibrary

Message = TypeVar("Message", onnx.FunctionProto, onnx.TypeProto)


@dataclass(frozen=True)
class Model:
    graph: Graph
    values: dict[str, Value]  # The values of the main graph, by name.
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable_initializers: list[NodeArg]  # Initializers that an input may replace.
    functions: dict[tuple[str, str], onnx.FunctionProto]
    reader: GraphReader  # Reads function bodies when they are inlined.
    metadata: ModelMetadata
    file: Path | None
    archive: Archive
    custom_ops: "CustomOpLibrary | None" = None


def load_model(
    source: ModelSource | Archive,
    custom_ops: "CustomOpLibrary | None" = None,
    dimensions: Mapping[tuple[str, str], int] | None = None,
) -> Model:
    """Load a model. `dimensions` maps a field name of ONNX's `Dimension` and its value to a static input size."""
    if isinstance(source, Archive):
        proto = onnx.ModelProto.FromString(source.skeleton)
        weights = WeightStore(None, source.size, source.weights)
        return _build_model(proto, None, weights, custom_ops, dimensions)
    with open_lazy_parser(source) as parser:
        proto, file, size = (parser.proto, parser.path, parser.size) if parser else read_proto(source)
        return _build_model(proto, file, WeightStore(file, size, lazy_parser=parser), custom_ops, dimensions)


def _build_model(
    proto: onnx.ModelProto,
    file: Path | None,
    weights: WeightStore,
    custom_ops: "CustomOpLibrary | None",
    dimensions: Mapping[tuple[str, str], int] | None,
) -> Model:
    for (field, label), size in (dimensions or {}).items():
        _fix_dimension(proto.graph, field, label, size)
    reader = GraphReader(weights, read_opsets(proto.opset_import) or {"": 1})  # Opset imports are optional before IR 3.
    try:
        values: dict[str, Value] = {}
        graph = reader.read_graph(proto.graph, ChainMap(values))
        for tensor in iter_function_tensors(proto):  # Bodies are read later, when the files may have been deleted.
            weights.read_tensor(tensor)
    finally:
        weights.close()
    detached_arrays = weights.detach_tensors()
    input_names = {value.name for value in graph.inputs}
    declared = [_make_node_arg(info) for info in proto.graph.input]
    return Model(
        graph=graph,
        values=values,
        inputs=[arg for arg in declared if arg.name in input_names],
        outputs=[_make_node_arg(info) for info in proto.graph.output],
        # Before IR 4 every initializer had to be listed as an input, so that does not make it overridable.
        overridable_initializers=[arg for arg in declared if arg.name not in input_names and proto.ir_version >= 4],
        functions={
            (normalize_domain(item.domain), f"{item.name}:{item.overload}".rstrip(":")): _copy_message(item)
            for item in proto.functions
        },
        reader=reader,
        metadata=ModelMetadata(
            producer_name=proto.producer_name,
            graph_name=proto.graph.name,
            graph_description=proto.graph.doc_string,
            domain=proto.domain,
            description=proto.doc_string,
            version=proto.model_version,
            custom_metadata_map={item.key: item.value for item in proto.metadata_props},
        ),
        file=file,
        archive=Archive(proto.SerializeToString(), detached_arrays),
        custom_ops=custom_ops,
    )


def _fix_dimension(graph: onnx.GraphProto, field: str, label: str, size: int) -> None:
    for info in graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if getattr(dim, field) != label:
                continue
            if is_static(dim) and dim.dim_value != size:
                raise InvalidArgument(
                    f"dimension '{label}' of input '{info.name}' is fixed at {dim.dim_value},"
                    f" so it cannot be overridden with {size}"
                )
            dim.dim_value = size


def _copy_message(message: Message) -> Message:
    """Copy a submessage, which would otherwise keep its whole parent message in memory."""
    return type(message).FromString(message.SerializeToString())


def _make_node_arg(info: onnx.ValueInfoProto) -> NodeArg:
    is_sparse = info.type.HasField("sparse_tensor_type")
    tensor = info.type.sparse_tensor_type if is_sparse else info.type.tensor_type
    shape = [dim.dim_value if is_static(dim) else dim.dim_param or None for dim in tensor.shape.dim]
    return NodeArg(info.name, dtypes.format_type(info.type), shape, _copy_message(info.type))
