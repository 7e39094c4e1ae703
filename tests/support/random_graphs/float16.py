"""Random float16 graphs whose intermediates are far outside float16's range.

Each is a portable float32 graph with the dtype replaced. onnxruntime runs the float32 graph on the
same numbers to give the expected results, because in float16 it rounds wherever data is moved.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import partita
from tests.support.nodes import NUMPY_TIER, Feeds
from tests.support.random_graphs import generate_portable_graph
from tests.support.random_graphs.onnxruntime_comparison import iterate_onnxruntime_outputs

TOLERANCE = 2e-3  # That of float32 graphs, and one rounding to float16.

_SCALE = 2048  # Applied twice. A power of two, so that scaling changes no digit.
_ALL = slice(None)
# The inputs that must be scaled for the operator's results to be scaled alike.
_SCALED_INPUTS = {
    **dict.fromkeys(("Add", "Sub", "Min", "Max", "Concat", "Where", "Pad"), _ALL),
    **dict.fromkeys(
        """Abs AveragePool ConvTranspose Expand Flatten Gather GatherElements LeakyRelu MatMul
        MaxPool Mul Neg ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Slice Split
        Tile Transpose Trilu Unsqueeze""".split(),  # noqa: SIM905
        slice(1),
    ),
}


class Float16Trial(NamedTuple):
    model: onnx.ModelProto
    runs: list[tuple[Feeds, list[np.ndarray]]]  # Feeds, and the expected outputs.


def draw_float16_trial(seed: int) -> Float16Trial:
    """Return the first graph from `seed` that has no cast and that onnxruntime can run."""
    for graph_seed in itertools.count(1000 * seed):
        model, series = generate_portable_graph(graph_seed)
        if any(node.op_type == "Cast" for node in model.graph.node):
            continue
        half_model = _convert_model(model, np.float32, np.float16)
        model = _convert_model(half_model, np.float16, np.float32)
        half_series = [_convert_feeds(feeds, np.float32, np.float16) for feeds in series]
        series = [_convert_feeds(feeds, np.float16, np.float32) for feeds in half_series]
        reference = partita.InferenceSession(model, providers=NUMPY_TIER)
        runs = [
            (half_series[feed_index], [_convert_array(y, np.float32, np.float16) for y in expected])
            for feed_index, _, expected in iterate_onnxruntime_outputs(model, series, reference)
        ]
        if runs:
            _scale_intermediates(half_model)
            return Float16Trial(half_model, runs)
    raise AssertionError("the seeds are unbounded")


def _convert_array(array: np.ndarray, source: type, target: type) -> np.ndarray:
    return array.astype(target) if array.dtype == source else array


def _convert_feeds(feeds: Feeds, source: type, target: type) -> Feeds:
    return {name: _convert_array(array, source, target) for name, array in feeds.items()}


def _convert_model(model: onnx.ModelProto, source: type, target: type) -> onnx.ModelProto:
    """Return a copy in which inputs, outputs and weights of dtype `source` have dtype `target`."""
    model = copy.deepcopy(model)
    source_code, target_code = (helper.np_dtype_to_tensor_dtype(np.dtype(t)) for t in (source, target))
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type == source_code:
            value.type.tensor_type.elem_type = target_code
    for weight in model.graph.initializer:
        array = _convert_array(numpy_helper.to_array(weight), source, target)
        weight.CopyFrom(numpy_helper.from_array(array, weight.name))
    return model


def _scale_intermediates(model: onnx.ModelProto) -> None:
    """Run each homogeneous operator on operands that are `_SCALE` squared times as large."""
    graph = model.graph
    inferred = onnx.shape_inference.infer_shapes(model).graph
    values = (*inferred.input, *inferred.value_info, *inferred.output)
    float16_names = {v.name for v in values if v.type.tensor_type.elem_type == TensorProto.FLOAT16}
    float16_names |= {w.name for w in graph.initializer if w.data_type == TensorProto.FLOAT16}
    graph.initializer.append(numpy_helper.from_array(np.array(_SCALE, np.float16), "scale"))
    scaled = [part for node in copy.deepcopy(graph).node for part in _scale_node(node, float16_names)]
    del graph.node[:]
    graph.node.extend(scaled)


def _scale_node(node: onnx.NodeProto, float16_names: set[str]) -> Iterator[onnx.NodeProto]:
    if node.op_type not in _SCALED_INPUTS or node.output[0] not in float16_names:
        yield node
        return
    for index in range(len(node.input))[_SCALED_INPUTS[node.op_type]]:
        if node.input[index] in float16_names:
            scaled_name = f"{node.output[0]}_operand{index}"
            yield from _apply_scale_twice("Mul", node.input[index], scaled_name)
            node.input[index] = scaled_name
    names = list(node.output)
    node.output[:] = [f"{name}_scaled" for name in names]
    yield node
    for scaled_name, name in zip(node.output, names, strict=True):
        yield from _apply_scale_twice("Div", scaled_name, name)


def _apply_scale_twice(op_type: str, operand: str, result: str) -> Iterator[onnx.NodeProto]:
    yield helper.make_node(op_type, [operand, "scale"], [f"{result}_halfway"])
    yield helper.make_node(op_type, [f"{result}_halfway", "scale"], [result])
