"""Remove dead nodes, link producers to consumers, and mark shape inputs and shape arithmetic."""

from itertools import compress

from partita.ir.graph import Graph, Node, Value
from partita.operators.host_evaluation import is_host_conditional, is_host_evaluable
from partita.operators.inference import shape_arithmetic
from partita.operators.inference.outputs import list_shape_inputs


def build_use_def_chains(graph: Graph) -> None:
    _mark_conditions(graph, {value for value in graph.inputs if _is_scalar_parameter(value)})
    _link_values(graph)


def _is_scalar_parameter(value: Value) -> bool:
    """Return whether a model input is a single flag or integer, such as a sample rate."""
    is_scalar = value.shape in ((), (1,)) and value.info.is_tensor
    return is_scalar and value.dtype in shape_arithmetic.SYMBOLIC_DTYPES


def _mark_conditions(graph: Graph, known: set[Value]) -> None:
    """Mark a condition as a shape input if the host can compute it from shapes and `known` values."""
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            _mark_conditions(subgraph, known)
        dynamic_inputs = [value for value in node.inputs if value and value.constant is None]
        if node.operator in shape_arithmetic.SHAPE_QUERY_OPS:
            known.update(node.outputs)
        elif known.issuperset(dynamic_inputs) and node.operator == "If":
            for value in dynamic_inputs:
                value.is_shape_input = True
        elif node.operator == "Loop" and len(node.outputs) > len(node.inputs[2:]):
            for value in known.intersection(node.inputs[:2]):  # They determine the length of the scan outputs.
                value.is_shape_input = True
        elif known.issuperset(dynamic_inputs) and is_host_evaluable(node):
            known.update(node.outputs)


def _link_values(graph: Graph) -> None:
    needed = set(graph.outputs)
    live: list[Node] = []
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        if node.operator == "If":
            _drop_unused_outputs(node, needed)
        for subgraph in node.subgraphs.values():
            if is_host_conditional(node):
                for result, output in zip(subgraph.outputs, node.outputs, strict=False):
                    result.is_shape_input |= output.is_shape_input
            _link_values(subgraph)
        live.append(node)
        needed.update(node.reads)
        _mark_shape_inputs(node)
    graph.nodes = live[::-1]

    local_values: set[Value] = set(graph.inputs)
    used: dict[Value, None] = {}
    for node in graph.nodes:
        for value in dict.fromkeys(node.reads):
            value.consumers.append(node)
            used[value] = None
        for value in node.outputs:
            value.producer = node
        local_values.update(node.outputs)
        node.is_shape_arithmetic = _is_shape_arithmetic(node)
    for value in graph.outputs:
        value.is_output = True
        used[value] = None
    graph.captures = [value for value in used if value not in local_values and value.constant is None]


def _drop_unused_outputs(node: Node, needed: set[Value]) -> None:
    """Remove unused outputs of an If and its branches, unless their counts differ, which is a run-time error."""
    branches = node.subgraphs.values()
    if all(len(branch.outputs) == len(node.outputs) for branch in branches):
        is_used = [value in needed for value in node.outputs]
        for branch in branches:
            branch.outputs = list(compress(branch.outputs, is_used))
        node.outputs = list(compress(node.outputs, is_used))


def _mark_shape_inputs(node: Node) -> None:
    shape_inputs = [node.inputs[index] for index in list_shape_inputs(node)]
    if any(value.is_shape_input for value in node.outputs) and node.operator not in shape_arithmetic.SHAPE_QUERY_OPS:
        # Propagation stops at a large tensor, of which only a few elements determine the shape.
        may_be_small = all(v.shape is None or v.info.is_small or len(v.shape) < 2 for v in node.reads)
        if is_host_evaluable(node) and may_be_small:
            shape_inputs = node.inputs
    for value in filter(None, shape_inputs):
        value.is_shape_input = True


def _is_shape_arithmetic(node: Node) -> bool:
    if node.operator in shape_arithmetic.SHAPE_QUERY_OPS:
        return True
    sources = [value.producer for value in node.reads if value.constant is None]
    if node.subgraphs or not sources:
        return False
    if not all(source and source.is_shape_arithmetic for source in sources):
        return False
    is_small = all(value.is_shape_input or value.info.is_small for value in node.outputs)
    return is_small and is_host_evaluable(node)
