"""Compare the NumPy tier's results for a random graph with onnxruntime's, where those are reliable."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx

import partita
from partita_cpu.codegen.target import get_host_target
from tests.support.nodes import Feeds, assert_outputs_match, create_onnxruntime_session
from tests.support.random_graphs import TOLERANCE

MATCHED, SKIPPED = "matched, including onnxruntime", "matched; onnxruntime was skipped"

# onnxruntime's errors for valid graphs that it does not support. Any other error is a failure.
_REFUSALS = (
    "NOT_IMPLEMENTED",  # It lacks kernels for some integer types.
    "by zero",  # It also rejects a zero divisor that no output depends on.
    "Input tensor has no dimensions",  # It does not pad a scalar.
    "Type Error: Type 'tensor(uint8)'",  # ONNX does not allow uint8 in a sum; Partita does.
    "Pad reflect",  # It does not reflect an axis of one element.
)
# Given an empty tensor, the windowed, normalization and attention operators raise, the recurrent ones abort
# the process, and the mean of nothing is 0 rather than NaN.
_WRONG_IF_EMPTY = (
    *("Conv", "ConvInteger", "ConvTranspose", "MaxPool", "AveragePool"),
    *("LayerNormalization", "RMSNormalization", "Attention"),
    *("RNN", "GRU", "LSTM", "ReduceMean"),
)
# These compare their operands, and so lose a NaN or not, by its position.
_WRONG_WITH_NAN = ("ReduceMax", "ReduceMin", "ArgMax", "MaxPool", "ScatterElements")


def compute_intermediates(model: onnx.ModelProto, feeds: Feeds, reference: partita.InferenceSession) -> Feeds:
    names = [name for node in model.graph.node for name in node.output]
    return dict(zip(names, reference.run(names, feeds), strict=True))


def _is_known_wrong(node: onnx.NodeProto, values: Feeds) -> bool:
    arrays = [values[name] for name in (*node.input, *node.output) if name in values]
    if node.op_type in _WRONG_IF_EMPTY and not all(array.size for array in arrays):
        return True
    if node.op_type in ("Add", "Sub", "Mul", "Div") and arrays[0].dtype == np.float16:
        return True  # It rounds the result if the next node only moves data.
    if node.op_type in ("MatMulInteger", "ConvInteger") and arrays[1].dtype == np.int8:
        target = get_host_target()  # Without VNNI, it sums pairs of terms in 16 bits, with saturation.
        return target.is_x86 and not target.has_vnni and np.abs(arrays[1].astype(int)).max(initial=0) > 64
    if node.op_type == "ReduceSum" and arrays[0].dtype.kind == "i":  # It sums them as doubles.
        return np.abs(arrays[0].astype(float)).sum() >= min(2**53, np.iinfo(arrays[0].dtype).max)
    return node.op_type in _WRONG_WITH_NAN and any(np.isnan(array).any() for array in arrays)


def iterate_onnxruntime_outputs(
    model: onnx.ModelProto, series: Sequence[Feeds], reference: partita.InferenceSession
) -> Iterator[tuple[int, list[np.ndarray], list[np.ndarray]]]:
    """Yield the index, the reference's outputs and onnxruntime's outputs for each feed on which it is reliable.

    The feeds must be finite, as many more of its kernels lose a NaN than are listed here.
    """
    graph, onnxruntime_session = model.graph, None
    weights = {weight.name: onnx.numpy_helper.to_array(weight) for weight in graph.initializer}
    for feed_index, feeds in enumerate(series):
        values = weights | feeds | compute_intermediates(model, feeds, reference)
        if any(_is_known_wrong(node, values) for node in graph.node):
            continue
        try:
            onnxruntime_session = onnxruntime_session or create_onnxruntime_session(model.SerializeToString())
            expected = onnxruntime_session.run(None, feeds)
        except Exception as error:
            if any(refusal in str(error) for refusal in _REFUSALS):
                continue
            raise
        yield feed_index, [values[output.name] for output in graph.output], expected


def compare_with_onnxruntime(
    model: onnx.ModelProto, series: Sequence[Feeds], reference: partita.InferenceSession
) -> str:
    status = SKIPPED
    for feed_index, actual, expected in iterate_onnxruntime_outputs(model, series, reference):
        assert_outputs_match(actual, expected, TOLERANCE, f"NumPy against onnxruntime, feeds {feed_index}")
        status = MATCHED
    return status
