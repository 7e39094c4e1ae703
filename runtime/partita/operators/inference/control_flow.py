"""Type and shape inference across the subgraphs of If, Loop, Scan and SequenceMap."""

from collections.abc import Sequence

from partita.ir import dtypes
from partita.ir.dims import make_unknown
from partita.ir.graph import Graph, Node
from partita.ir.value_info import ValueInfo


def _drop_shape(info: ValueInfo) -> ValueInfo:
    return ValueInfo(info.dtype, is_tensor=info.is_tensor)


def infer_body_inputs(node: Node, inputs: Sequence[ValueInfo | None], body: Graph) -> list[ValueInfo]:
    """Infer only the types of the inputs of `body`, because shapes may change between iterations."""
    declared = [value.info for value in body.inputs]
    match node.operator:
        case "Loop" if len(declared) >= 2:
            # Some exporters declare the counter and the condition with rank 1, and depend on that rank.
            counter, condition = ((1,) if info.shape else () for info in declared[:2])
            header = [ValueInfo(dtypes.INT64, counter), ValueInfo(dtypes.BOOL, condition)]
            return header + _merge_input_types(declared[2:], inputs[2:])
        case "Scan":
            return _merge_input_types(declared, inputs[1:] if node.opset < 9 else inputs)
        case "SequenceMap":
            return _merge_input_types(declared, [info and ValueInfo(info.dtype) for info in inputs])
    return _merge_input_types(declared, [])


def _merge_input_types(declared: Sequence[ValueInfo], inputs: Sequence[ValueInfo | None]) -> list[ValueInfo]:
    if len(inputs) != len(declared):
        inputs = declared
    return [
        _drop_shape(actual if actual and formal.dtype is None else formal)
        for formal, actual in zip(declared, inputs, strict=True)
    ]


def infer_outputs(node: Node, inputs: Sequence[ValueInfo | None]) -> list[ValueInfo] | None:
    """Infer the outputs of `node` from the already inferred outputs of its subgraphs."""
    bodies = [[value.info for value in graph.outputs] for graph in node.subgraphs.values()]
    match node.operator, bodies:
        case "If", [first, second]:
            infos = list(map(_merge_branches, first, second))
        case "Loop", [[_, *rest]]:
            infos = list(map(_drop_shape, rest))
        case "Scan", [results]:
            infos = list(map(_drop_shape, results))
        case "SequenceMap", [results]:
            infos = [ValueInfo(info.dtype, is_tensor=False) for info in results]
        case _:
            return None
    return infos[: len(node.outputs)] if len(infos) >= len(node.outputs) else None


def _merge_branches(a: ValueInfo, b: ValueInfo) -> ValueInfo:
    shape = None
    if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
        shape = tuple(x if x == y else make_unknown() for x, y in zip(a.shape, b.shape, strict=True))
    dtype = b.dtype if a.dtype is None else a.dtype
    return ValueInfo(dtype, shape, is_tensor=a.is_tensor and b.is_tensor)
