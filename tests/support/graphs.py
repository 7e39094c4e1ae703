"""Build a model node by node: `g.Relu(g.MatMul(x, g.add_weight(4, 8)))`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class GraphBuilder:
    """Operands are value names. Any other operand becomes an initializer: int64 for ints, float32 for floats."""

    def __init__(self, opset: int = 21, seed: int = 0) -> None:
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def add_input(self, name: str, shape: Sequence[int | str | None], dtype: Any = np.float32) -> str:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def add_weight(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> str:
        return self.add_constant(np.asarray(self.rng.normal(mean, scale, shape), np.float32))

    def add_node(self, op_type: str, *operands: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Return the output's name, or a list of names if `outputs` > 1. None is an omitted operand."""
        inputs = ["" if x is None else x if isinstance(x, str) else self.add_constant(x) for x in operands]
        name = f"{op_type}_{len(self.nodes)}"
        results = [f"{name}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.add_node, op_type)

    def build_model(self, *outputs: str, **named_outputs: str) -> onnx.ModelProto:
        """Build the model. An output that is passed by keyword is renamed to that keyword."""
        nodes = self.nodes + [helper.make_node("Identity", [v], [k], k) for k, v in named_outputs.items()]
        results = [onnx.ValueInfoProto(name=name) for name in (*outputs, *named_outputs)]
        graph = helper.make_graph(nodes, "graph", self.inputs, results, self.initializers)
        opsets = {node.domain: 1 for node in nodes} | {"": self.opset}
        imports = [helper.make_opsetid(*item) for item in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)
