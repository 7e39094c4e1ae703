"""The NumPy tier, which supports every operator and is the runtime's reference provider."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from partita.errors import NodeFailed, PartitaError
from partita.execution.executor import Call, make_executable
from partita.execution.profiler import Activity
from partita.execution.replan import ReplanRequest
from partita.ir.graph import Graph, Node
from partita.operators.decompositions import constant_evaluation
from partita.operators.inference.element_types import list_allowed_dtypes
from partita.operators.registry import OperatorEntry
from partita.provider import Executable, OpSupport, ReferenceProvider, Region
from partita.sparse.tensor import SparseTensor
from partita.utils.properties import cached_property
from partita.utils.signals import reraise_signal_exception
from partita_cpu import options
from partita_cpu.reference import KERNELS
from partita_cpu.reference.control_flow.subgraph import Subgraph
from partita_cpu.reference.precision import widen_inputs

NodeStates = dict[str, dict[str, Any]]  # State that kernels retain between runs, by node path.


class NumpyTier(ReferenceProvider):
    name = options.NAME
    tier = "numpy"
    rank = 100
    option_defaults = options.OPTION_DEFAULTS

    @cached_property
    def _node_states(self) -> NodeStates:
        """Stored on the tier, which lives as long as its session, so that a rebuilt plan shares the states."""
        return {}

    def supported_ops(self) -> Iterator[OpSupport]:
        for versions in KERNELS:
            newest, oldest = versions[0], versions[-1]
            opset = newest.until or onnx.defs.onnx_opset_version()
            dtype_names = newest.traits.dtypes or list_allowed_dtypes(newest.domain, newest.op_type, opset)
            opsets, limits = (oldest.since, newest.until), newest.traits.limits
            yield OpSupport(newest.domain, newest.op_type, opsets, tuple(dtype_names), limits)

    def refusal(self, node: Node) -> str | None:
        entry = KERNELS.find_entry(node)
        return entry.get_signature_mismatch(node) if entry else f"no kernel for {node.operator} at opset {node.opset}"

    def find_kernel(self, node: Node) -> OperatorEntry | None:
        return KERNELS.find_entry(node)

    def evaluate_node(self, node: Node, inputs: Sequence[Any]) -> list[Any]:
        with np.errstate(all="ignore"):
            return list(_bind_kernel(node, {}, {})(inputs))

    def compile(self, region: Region) -> Executable:
        bodies = {
            body: region.bodies.get(body) or self._compile_body(body)
            for node in region.nodes
            for body in node.subgraphs.values()
        }
        calls = [
            Call(self._compile_node(node, bodies), [*node.inputs, *_get_captures(node)], node.outputs)
            for node in region.nodes
        ]
        constants = {
            value: value.constant
            for value in (*region.outputs, *(v for node in region.nodes for v in node.reads))
            if value.constant is not None
        }
        run = make_executable(region.inputs, calls, region.outputs, {None: None, **constants})
        entries = map(KERNELS.find_entry, region.nodes)
        if all(entry and entry.traits.quiet for entry in entries):
            return run
        # ONNX arithmetic produces NaN and infinity without a warning.
        return np.errstate(all="ignore")(run)

    def _compile_node(self, node: Node, bodies: Mapping[Graph, Executable]) -> Executable:
        call = _bind_kernel(node, bodies, self._node_states)
        if profiler := self.settings.profiler:
            activity = Activity("Node", node.op_type, self.name, self.tier)
            return profiler.wrap_timer(call, profiler.attach_nodes(activity, [node]))
        return call

    def _compile_body(self, body: Graph) -> Executable:
        """Compile a subgraph for a region that has no `bodies`, because its provider inlines them."""
        inputs = [*body.inputs, *body.captures]
        return self.compile(Region(body.nodes, inputs, body.outputs, self, self))


def _get_captures(node: Node) -> list[Any]:
    return [value for graph in node.subgraphs.values() for value in graph.captures]


def _bind_kernel(node: Node, bodies: Mapping[Graph, Executable], states: NodeStates) -> Executable:
    """Return a function that evaluates `node` on its inputs followed by its captures."""
    if entry := KERNELS.find_entry(node):
        function, keywords = entry.function, entry.get_keywords(node)
    else:  # The node is from a region of another provider, which supports it without decomposition.
        function, keywords = lambda *inputs: tuple(constant_evaluation.evaluate_decomposition(node, inputs)), {}
    if node.has_half_constants:
        function = widen_inputs(function)
    if "node_state" in keywords:
        keywords["node_state"] = states.setdefault(node.path, {})
    input_count, output_count, subgraphs = len(node.inputs), len(node.outputs), node.subgraphs

    state = keywords["node_state"] if hasattr(function, "is_prepared") else {}

    def bind_subgraphs(captured: Sequence[Any]) -> dict[str, Any]:
        result = dict(keywords)
        for name, graph in subgraphs.items():
            count = len(graph.captures)
            result[name] = Subgraph(graph, bodies[graph], captured[:count])
            captured = captured[count:]
        return result

    def call_kernel(inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            if state:
                results = state["run"](*inputs)
            elif subgraphs:
                results = function(*inputs[:input_count], **bind_subgraphs(inputs[input_count:]))
            else:
                results = function(*inputs, **keywords)
            if type(results) is not tuple:
                if output_count == 1 and isinstance(results, _VALUE_TYPES):
                    return [results]
                results = (results,)
            if len(results) < output_count:
                raise ValueError(f"the kernel returned {len(results)} outputs; expected {output_count}")
        except Exception as error:
            reraise_signal_exception(error)
            if subgraphs and isinstance(error, PartitaError | ReplanRequest):
                raise  # The error already names a node of the subgraph.
            cause = str(error) or type(error).__name__
            raise NodeFailed(f"{node.describe(inputs[:input_count])}: {cause}") from error
        # NumPy returns a scalar for a result of rank 0.
        return [r if isinstance(r, _VALUE_TYPES) else _convert_to_array(r) for r in results[:output_count]]

    return call_kernel


_VALUE_TYPES = (np.ndarray, list, dict, type(None), SparseTensor)


def _convert_to_array(scalar: Any) -> np.ndarray:
    return np.asarray(scalar, None if isinstance(scalar, np.generic) else object)
