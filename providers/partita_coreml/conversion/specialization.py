"""A region specialized for static shapes, split into values folded on the host and nodes for the program."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from partita.ir.dims import Undecided
from partita.ir.graph import Node, Value
from partita.ir.value_info import ValueInfo
from partita.operators.inference.outputs import INVALID_NODE_ERRORS, infer_exact_outputs
from partita.operators.inference.shape_arithmetic import SHAPE_QUERY_OPS
from partita.provider import Declined, Region
from partita.utils.signals import reraise_signal_exception
from partita_coreml import tensor_types
from partita_coreml.builders import OpBuilder, find_builder

# Their results depend only on shapes and shape inputs, so they need no builder.
HOST_OPERATORS = {"Shape": 1, "Size": 1, "ConstantOfShape": 9, "Range": 11}  # Each with its first opset.


class PossiblyInvalidInput(Declined):
    """The feeds may be invalid for a node. If the reference confirms it, the run raises instead of falling back."""


def is_host_evaluated(node: Node) -> bool:
    return node.is_shape_arithmetic or node.operator in HOST_OPERATORS


def find_specialized_values(nodes: Sequence[Node]) -> dict[Value, Node]:
    """Map each value that must be a constant in a specialization to a node that requires this."""
    specialized: dict[Value, Node] = {}
    for node in nodes:
        if is_host_evaluated(node):
            specialized.update(dict.fromkeys([] if node.operator in SHAPE_QUERY_OPS else node.reads, node))
        elif builder := find_builder(node):
            specialized.update(dict.fromkeys(builder.get_static_inputs(node).values(), node))
    return specialized


class Specialization:
    def __init__(self, region: Region, input_infos: Mapping[Value, ValueInfo]) -> None:
        """Specialize `region`. `input_infos` has each input's shape, and the value of each specialized input."""
        self._reference = region.reference
        self._infos = {value: _fold_empty_tensor(info) for value, info in input_infos.items()}
        self.node_builders: list[tuple[Node, OpBuilder]] = []
        for node in region.nodes:
            self._add_node(node)
        used_values = {value for node, _ in self.node_builders for value in node.reads}
        self.inputs = [v for v in region.inputs if v in used_values and self.get_info(v).constant is None]
        self.outputs = [v for v in region.outputs if self.get_info(v).constant is None]

    def get_info(self, value: Value) -> ValueInfo:
        return self._infos.get(value, value.info)

    def _add_node(self, node: Node) -> None:
        try:
            outputs = self._infer_outputs(node)
        except (Undecided, *INVALID_NODE_ERRORS) as error:
            reraise_signal_exception(error)
            raise PossiblyInvalidInput(str(error) or "its output shape depends on data", [node]) from error
        self._infos.update(zip(node.outputs, map(_fold_empty_tensor, outputs), strict=True))
        if all(self.get_info(value).constant is not None for value in node.outputs):
            return
        builder = find_builder(node)
        static_inputs = builder.get_static_inputs(node).values() if builder else ()
        if builder is None or any(self.get_info(value).constant is None for value in static_inputs):
            raise Declined("it requires a constant input that cannot be folded on the host", [node])
        for value in builder.get_program_values(node):
            info = self.get_info(value)
            if reason := tensor_types.get_tensor_refusal(value.name, info):
                raise Declined(reason, [node])
            if 0 in info.dims and value in node.inputs and not builder.traits.skips_empty:
                raise PossiblyInvalidInput(f"'{value.name}' is empty, and Core ML has no empty tensors", [node])
        self.node_builders.append((node, builder))

    def _infer_outputs(self, node: Node) -> list[ValueInfo]:
        inputs = [self.get_info(value) if value else None for value in node.inputs]
        if all(info is None or info.constant is not None for info in inputs):
            # Shape inference does not fold large results.
            arrays = [info.constant if info else None for info in inputs]
            return list(map(ValueInfo.from_array, self._reference.evaluate_node(node, arrays)))
        return infer_exact_outputs(node, inputs, self._reference)

    def compute_digest(self) -> str:
        """Hash the program's structure and constants, independently of value names."""
        digest, value_ids = hashlib.sha256(), dict[Value, int]()

        def get_value_id(value: Value | None) -> int | None:
            if value and value not in value_ids:
                value_ids[value] = len(value_ids)
                info = self.get_info(value)
                digest.update(f"{info};{info.constant is None};".encode())
                if info.constant is not None:
                    digest.update(np.ascontiguousarray(info.constant).data)
            return value_ids[value] if value else None

        def hash_items(*items: object) -> None:
            digest.update(repr(items).encode())

        hash_items(*map(get_value_id, self.inputs))
        for node, _ in self.node_builders:
            hash_items(node.operator, node.opset, sorted(node.attributes.items()))
            hash_items(list(map(get_value_id, node.inputs)), list(map(get_value_id, node.outputs)))
        hash_items(*map(get_value_id, self.outputs))
        return digest.hexdigest()


def _fold_empty_tensor(info: ValueInfo) -> ValueInfo:
    """Replace an empty tensor with a constant, so that it never enters the program."""
    return ValueInfo.from_array(np.empty(tuple(map(int, info.dims)), info.dtype)) if 0 in info.dims else info
