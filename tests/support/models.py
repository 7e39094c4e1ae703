"""Small models, written in ONNX's text syntax."""

import numpy as np
import onnx

import partita

NUMPY_TIER = ("CPUExecutionProvider", {"compile": False})

CHAIN = """(float[n] x) => (float[n] y) {
    [first] a = Neg(x)
    [second] b = Abs(a)
    [third] y = Add(b, x)
}"""


def parse_model(text, opset=21, **weights):
    """Parse a graph without its name, optionally followed by functions of the domain `local`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> graph '
    model = onnx.parser.parse_model(header + text)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def make_session(text, providers=None, allow_fallback=True, **weights):
    options = partita.SessionOptions(allow_fallback=allow_fallback)
    return partita.InferenceSession(parse_model(text, **weights), options, providers)


def index_by_node(records, field):
    return {record.node: getattr(record, field) for record in records}


def make_floats(*values):
    return np.array(values, np.float32)
