"""A single pass that copies a loaded graph into the form that providers receive.

It infers dtypes and shapes, folds constants, merges duplicates, expands functions, promotes 16-bit floats and removes
dead nodes. All its rewrites are provider-independent.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx

from partita.errors import InvalidGraph
from partita.ir.dims import Undecided
from partita.ir.graph import Graph, Node, Value
from partita.ir.keys import make_array_key, make_operation_key
from partita.ir.value_info import ValueInfo, widen_info
from partita.loading.model import Model
from partita.loading.reader import get_constant_value, normalize_domain
from partita.operators.decompositions import DECOMPOSITIONS, Builder
from partita.operators.inference import control_flow
from partita.operators.inference.element_types import infer_output_types
from partita.operators.inference.outputs import INVALID_NODE_ERRORS, infer_outputs, is_deterministic
from partita.operators.registry import OperatorEntry
from partita.planning import sparsity
from partita.planning.promotion import FindProvider, Promoter
from partita.planning.schema_functions import get_schema_function
from partita.planning.subgraph_promotion import SubgraphPromoter
from partita.planning.use_def import build_use_def_chains
from partita.provider import ReferenceProvider
from partita.utils.signals import reraise_signal_exception

if TYPE_CHECKING:
    from partita.custom_ops.library import CustomOpLibrary

MAX_NESTING = 64  # Counts both functions and subgraphs.
MAX_EXPANDED_NODES = 1_000_000
# The total size of folded constants is limited to MAX_FOLDED_BYTES + MAX_FOLDED_GROWTH * model size.
MAX_FOLDED_BYTES, MAX_FOLDED_GROWTH = 1 << 30, 64


class Simplifier:
    def __init__(
        self,
        model: Model,
        reference: ReferenceProvider,
        is_supported: Callable[[Node], bool],
        find_provider: FindProvider,
    ) -> None:
        """Create a simplifier. Nodes for which `is_supported` is false are expanded."""
        self._model, self._reference, self._is_supported = model, reference, is_supported
        self._promoter = Promoter(self._append_node, self._infer_dtypes, find_provider)
        self._subgraph_promoter = SubgraphPromoter(self._promoter, self._simplify_subgraphs)
        self._copies: dict[Value, Value] = {}
        self._nodes: list[Node] = []
        # Holding the node keeps alive the arrays whose ids are in its key.
        self._nodes_by_key: dict[Hashable, Node] = {}
        self._nesting_level = self._expanded_node_count = self._folded_bytes = 0
        self._max_folded_bytes = MAX_FOLDED_BYTES + MAX_FOLDED_GROWTH * model.archive.size
        self._function_sizes: dict[tuple[str, str], int] = {}
        self._output_is_sparse = {
            arg.name: arg.type.startswith("sparse") for arg in model.outputs if arg.type != "unknown"
        }
        # Every node of the model by path, and the status of those that were replaced.
        self.user_nodes = {node.path: node for node in model.graph.walk_nodes()}
        self.node_statuses: dict[str, str] = {}
        self.deferred: set[Node] = set()  # These are expanded at run time.

    def run(self, inputs: Mapping[Value, ValueInfo], outputs: Sequence[Value]) -> Graph:
        graph = self._copy_graph(self._model.graph.nodes, inputs, outputs)
        self._promoter.release_values()
        build_use_def_chains(graph)
        return graph

    def _copy_graph(
        self,
        nodes: Sequence[Node],
        inputs: Mapping[Value, ValueInfo],
        outputs: Sequence[Value],
        promoted: Collection[Value] = (),
    ) -> Graph:
        """Return a simplified copy of a graph, in which the inputs in `promoted` are float32."""
        enclosing = self._nodes, self._nodes_by_key
        self._nodes, self._nodes_by_key = [], {}
        parameters = []
        for value, info in inputs.items():
            parameters.append(Value(value.name, widen_info(info) if value in promoted else info))
            self._copies[value] = self._promoter.demote_value(parameters[-1], info, value.name)
        results = self._inline_graph(Graph([], list(outputs), list(nodes)))
        results = list(map(self._convert_output, outputs, results))
        graph = Graph(parameters, results, self._nodes)
        self._nodes, self._nodes_by_key = enclosing
        return graph

    def _convert_output(self, output: Value, result: Value) -> Value:
        """Convert `result` to dense for a subgraph output, and to the declared format for a model output."""
        if self._nesting_level:
            return sparsity.convert_format(result, False, output.name, self._add_node)
        if self._model.values.get(output.name) is not output:
            return result
        is_sparse = self._output_is_sparse.get(output.name, result.info.is_sparse)
        return sparsity.convert_format(result, is_sparse, output.name, self._add_node)

    def _copy_value(self, value: Value) -> Value:
        """Return the copy of `value`. A function's arguments are already copies, and map to themselves."""
        if value not in self._copies and value.constant is not None:
            self._copies[value] = Value(value.name, value.info)
        return self._copies.get(value, value)

    def _inline_graph(self, body: Graph) -> list[Value]:
        self._nesting_level += 1
        if self._nesting_level > MAX_NESTING:
            raise InvalidGraph(f"functions and subgraphs nest more than {MAX_NESTING} deep")
        for node in body.nodes:
            copy = node.with_values(
                [value and self._copy_value(value) for value in node.inputs],
                [Value(value.name, value.info) for value in node.outputs],
            )
            self._copies.update(zip(node.outputs, self._add_node(copy), strict=False))
        self._nesting_level -= 1
        return [self._copy_value(value) for value in body.outputs]

    def _add_node(self, node: Node) -> list[Value]:
        """Add a node whose inputs are copies, and return the values that replace its outputs."""
        if (library := self._model.custom_ops) and library.defines_node(node):
            return self._add_custom_node(node, library)
        if function := self._model.functions.get((node.domain, node.op_type)):
            self._check_expansion(self._count_function_nodes((node.domain, node.op_type)))
            return self._replace_node(node, "expanded", self._inline_function(function, node, node.origin))
        if folded := self._fold_trivial_node(node):
            return folded
        has_sparse_input = any(value and value.info.is_sparse for value in node.inputs)
        if has_sparse_input and (replacement := sparsity.rewrite_sparse_node(node, self._add_node)):
            return self._replace_node(node, "expanded", replacement)
        if not self._is_supported(node) and not self._is_supported(self._infer_dtypes(node)):
            try:
                if expansion := self._expand_node(node):
                    return self._replace_node(node, "expanded", expansion)
            except Undecided:  # Nodes that the partial expansion added are dead, and will be removed.
                self.node_statuses[node.path] = "deferred"
        if node.subgraphs:
            return self._subgraph_promoter.add_node(node)
        if unchanged := self._promoter.elide_cast(node):
            return self._replace_node(node, "folded", [unchanged])
        return self._promoter.add_node(node)

    def _append_node(self, node: Node, may_merge: bool = True) -> list[Value]:
        """Merge, fold or append a node that is not expanded and whose subgraphs are simplified."""
        if self.node_statuses.get(node.path) == "deferred":
            self.deferred.add(node)
        key = _make_node_key(node) if may_merge and is_deterministic(node) else node
        if key in self._nodes_by_key:
            return self._replace_node(node, "duplicate", self._nodes_by_key[key].outputs)

        inputs = [value.info if value else None for value in node.inputs]
        infos = infer_outputs(node, inputs, self._reference)
        if node.subgraphs:
            infos = control_flow.infer_outputs(node, inputs) or infos
        for value, info in zip(node.outputs, infos, strict=True):
            value.info = _merge_declared_info(info, value.info)
        self._nodes_by_key[key] = node
        if all(info.constant is not None for info in infos):
            self._count_folded_bytes(node)
            if node.operator == "DequantizeLinear":
                node.outputs[0].dequantized_by = node
            return self._replace_node(node, "folded", node.outputs)
        self._nodes.append(node)
        return node.outputs

    def _count_folded_bytes(self, node: Node) -> None:
        self._folded_bytes += sum(getattr(value.constant, "nbytes", 0) for value in node.outputs)
        if self._folded_bytes > self._max_folded_bytes:
            raise InvalidGraph(
                f"folding constants takes more than {self._max_folded_bytes >> 20} MiB, at {node.describe()}"
            )

    def _add_custom_node(self, node: Node, library: "CustomOpLibrary") -> list[Value]:
        """Append a custom operator. It may have state, so it is neither folded nor merged."""
        node.is_custom = True
        if not library.accepts_sparse_inputs(node):
            sparsity.densify_inputs(node, self._add_node)
        self._simplify_subgraphs(node)
        for value, info in zip(node.outputs, library.infer_outputs(node), strict=True):
            value.info = info
        self._nodes.append(node)
        return node.outputs

    def _infer_dtypes(self, node: Node) -> Node:
        """Return a copy of `node` with output dtypes, on which the support of some providers depends."""
        try:
            infos = infer_output_types(node, [value.info if value else None for value in node.inputs])
        except (InvalidGraph, *INVALID_NODE_ERRORS) as error:
            reraise_signal_exception(error)
            return node
        pairs = zip(node.outputs, infos, strict=True)
        return node.with_values(node.inputs, [Value(v.name, _merge_declared_info(info, v.info)) for v, info in pairs])

    def _replace_node(self, node: Node, status: str, results: list[Value]) -> list[Value]:
        self.node_statuses[node.path] = status
        for declared, result in zip(node.outputs, results, strict=True):
            if result.dtype is None:
                result.info = _merge_declared_info(result.info, declared.info)
        return results

    def _fold_trivial_node(self, node: Node) -> list[Value] | None:
        """Return the results of a node that requires no computation, or else None."""
        match node.operator, node.inputs:
            case "Constant", []:
                constant = Value(node.outputs[0].name, ValueInfo.from_array(get_constant_value(node)))
                return self._replace_node(node, "folded", [constant])
            case (("Identity" | "Dropout"), [Value() as x, *rest]) if len(node.outputs) == 1 and len(rest) < 2:
                return self._replace_node(node, "folded", [x])
            case "If", [Value(constant=np.ndarray(size=1) as condition)]:
                branch = node.subgraphs.get("then_branch" if condition.item() else "else_branch")
                if branch and len(branch.outputs) == len(node.outputs):
                    return self._replace_node(node, "folded", self._inline_graph(branch))
        return None

    def _simplify_subgraphs(self, node: Node, promoted: Collection[Value] = ()) -> None:
        inputs = [value.info if value else None for value in node.inputs]
        node.attributes = dict(node.attributes)
        for name, body in node.subgraphs.items():
            infos = control_flow.infer_body_inputs(node, inputs, body)
            parameters = dict(zip(body.inputs, infos, strict=True))
            node.attributes[name] = self._copy_graph(body.nodes, parameters, body.outputs, promoted)
            node.attributes[name].declared_outputs = [value.info for value in body.outputs]

    def _expand_node(self, node: Node) -> list[Value] | None:
        """Inline the node's decomposition or function body. Raise `Undecided` if that needs unknown input types."""
        try:
            if entry := DECOMPOSITIONS.find_entry(node):
                return self._decompose_node(entry, node)
            function = get_schema_function(node)
        except Undecided:
            raise
        except INVALID_NODE_ERRORS as error:
            reraise_signal_exception(error)
            tensors = [value for value in node.inputs if value and value.info.is_tensor]
            if any(value.dtype is None or value.shape is None for value in tensors):
                raise Undecided from error  # The unknown dtype or shape may have caused the error.
            raise InvalidGraph(f"{node.describe()}: {error}") from error
        return self._inline_function(function, node, node.origin or node.path) if function else None

    def _decompose_node(self, entry: OperatorEntry, node: Node) -> list[Value]:
        if mismatch := entry.get_signature_mismatch(node, leading=1):
            raise InvalidGraph(f"{node.describe()}: {mismatch}")
        builder = Builder(node, self._add_node, self._inline_subgraph)
        returned = entry.function(builder, *node.inputs, **entry.get_keywords(node))
        returned = returned if isinstance(returned, tuple) else (returned,)
        results = []
        for index, output in enumerate(node.outputs):
            result = returned[index] if index < len(returned) else None
            if result is None and output.name:
                raise InvalidGraph(
                    f"{node.describe()} has {len(node.outputs)} outputs, but output {index} is not implemented"
                )
            results.append(result or output)
        return results

    def _inline_subgraph(self, body: Graph, inputs: Sequence[Value]) -> list[Value]:
        self._copies.update(zip(body.inputs, inputs, strict=True))
        return self._inline_graph(body)

    def _inline_function(self, function: onnx.FunctionProto, node: Node, origin: str | None) -> list[Value]:
        body = self._model.reader.read_function(function, node, origin)
        self._expanded_node_count += len(body.nodes)
        self._check_expansion(0)
        if origin is None:
            self.user_nodes.update((inner.path, inner) for inner in body.walk_nodes())
        return self._inline_graph(body)

    def _check_expansion(self, pending_count: int) -> None:
        if self._expanded_node_count + pending_count > MAX_EXPANDED_NODES:
            raise InvalidGraph(f"functions expand to more than {MAX_EXPANDED_NODES} nodes")

    def _count_function_nodes(self, key: tuple[str, str], nesting_level: int = 0) -> int:
        """Return a lower bound on the nodes that a call expands to, so that an excessive one is rejected early."""
        sizes = self._function_sizes
        if key not in sizes and nesting_level < MAX_NESTING and (body := self._model.functions.get(key)):
            sizes[key] = 0  # MAX_NESTING rejects recursion.
            callees = ((normalize_domain(node.domain), node.op_type) for node in body.node)
            sizes[key] = sum(1 + self._count_function_nodes(callee, nesting_level + 1) for callee in callees)
        return sizes.get(key, 0)


def _merge_declared_info(inferred: ValueInfo, declared: ValueInfo) -> ValueInfo:
    """Complete `inferred` with the declared dtype. Declared shapes are unreliable, and are ignored."""
    if declared.dtype is None or (inferred.dtype is not None and inferred.is_tensor):
        return inferred
    dtype = declared.dtype if inferred.dtype is None else inferred.dtype
    return ValueInfo(dtype, inferred.shape, None, declared.is_tensor, declared.is_sparse)


def _make_node_key(node: Node) -> Hashable:
    """Return a key that is equal only for nodes with equal results."""
    operands = [v if not v or v.constant is None else make_array_key(v.constant) for v in node.inputs]
    return make_operation_key(node), *operands
