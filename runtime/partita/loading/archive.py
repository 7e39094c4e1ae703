"""A picklable snapshot of a loaded model, from which it can be loaded again."""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from partita.loading.weights import get_detached_key

_MAX_INLINE_BYTES = 1 << 30  # Protobuf's limit is twice this, for the whole file.


class Archive(NamedTuple):
    """The weights are the same arrays that the loaded graph uses, so the archive adds little memory."""

    skeleton: bytes  # A ModelProto whose larger tensors hold only a key into `weights`.
    weights: Mapping[str, np.ndarray]

    @property
    def size(self) -> int:
        return len(self.skeleton) + sum(array.nbytes for array in self.weights.values())

    def save(self, file: str | PathLike[str]) -> None:
        proto = onnx.ModelProto.FromString(self.skeleton)
        for tensor in (*_iter_graph_tensors(proto.graph), *iter_function_tensors(proto)):
            if (key := get_detached_key(tensor)) in self.weights:
                tensor.CopyFrom(numpy_helper.from_array(self.weights[key], tensor.name))
        is_large, data = self.size > _MAX_INLINE_BYTES, f"{Path(file).name}.data"
        onnx.save(proto, file, "protobuf", save_as_external_data=is_large, location=data)


def iter_function_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for function in proto.functions:
        yield from _iter_attribute_tensors(function.attribute_proto)
        yield from _iter_attribute_tensors(item for node in function.node for item in node.attribute)


def _iter_graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _iter_attribute_tensors(item for node in graph.node for item in node.attribute)


def _iter_attribute_tensors(items: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for item in items:
        yield from item.tensors
        if item.HasField("t"):
            yield item.t
        if item.HasField("sparse_tensor"):
            yield from (item.sparse_tensor.values, item.sparse_tensor.indices)
        if item.HasField("g"):
            yield from _iter_graph_tensors(item.g)
