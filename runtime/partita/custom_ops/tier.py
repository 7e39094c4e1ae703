"""Run custom operators as one more tier of a provider, on that provider's device."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from partita.errors import NodeFailed
from partita.execution.executor import Call, SequentialExecutor
from partita.execution.replan import ReplanRequest
from partita.ir import dtypes
from partita.ir.graph import Node, Value, describe_value
from partita.ir.value_info import make_read_only
from partita.operators.registry import OperatorEntry, OperatorTable
from partita.provider import HOST, Declined, Executable, OpSupport, Provider, Region
from partita.sparse.tensor import to_sparse_tensor
from partita.utils.masked_arrays import to_unmasked_array
from partita.utils.signals import reraise_signal_exception


@dataclass
class CustomOpState:
    """The state of one session's custom operators, which persists across replanning."""

    instances: dict[tuple[str, str], Callable[..., Any]] = field(default_factory=dict)  # By provider and node path.
    observed_dtypes: dict[tuple[str, int], np.dtype] = field(default_factory=dict)  # By node path and output index.


class CustomTier(Provider):
    tier = "custom"
    runs_custom_ops = True

    def __init__(
        self, provider: Provider, table: OperatorTable, state: CustomOpState, on_new_dtype: Callable[[], None]
    ) -> None:
        super().__init__(settings=provider.settings)
        vars(self).update(name=provider.name, device=provider.device)
        self._table, self._state, self._on_new_dtype = table, state, on_new_dtype

    def supported_ops(self) -> Iterable[OpSupport]:
        for newest, *older in self._table:
            first = (older or [newest])[-1].since
            yield OpSupport(newest.domain, newest.op_type, (first, newest.until), ())

    def refusal(self, node: Node) -> str | None:
        if (entry := self._table.find_entry(node)) is None:
            return f"no custom {node.operator} is registered for opset {node.opset}"
        if node.subgraphs and self.device != HOST:
            return "a custom operator with subgraphs runs on the host"
        return None if isinstance(entry.function, type) else entry.get_signature_mismatch(node)

    def compile(self, region: Region) -> Executable:
        calls = []
        for node in region.nodes:
            captures = [value for body in node.subgraphs.values() for value in body.captures]
            calls.append(Call(self._bind_node(node, region), [*node.inputs, *captures], node.outputs))
        reads = (value for node in region.nodes for value in node.reads)
        constants = {v: self._convert_input(v.constant) for v in reads if v.constant is not None}
        return SequentialExecutor(region.inputs, calls, region.outputs, {None: None, **constants}).run

    def _bind_node(self, node: Node, region: Region) -> Executable:
        """Return an executable that takes the node's inputs followed by its captures."""
        entry, subgraphs, input_count = self._table.find_entry(node), node.subgraphs, len(node.inputs)
        assert entry is not None
        keywords = {key: item for key, item in entry.get_keywords(node).items() if key not in subgraphs}
        function = entry.function
        if isinstance(function, type):
            function, keywords = self._get_instance(entry, node, keywords), {}

        def run_node(operands: Sequence[Any]) -> list[Any]:
            inputs, captured, bodies = operands[:input_count], operands[input_count:], {}
            for name, body in subgraphs.items():
                bodies[name] = _bind_captures(region.bodies[body], body.inputs, captured[: len(body.captures)])
                captured = captured[len(body.captures) :]
            try:
                results = function(*map(self._convert_input, inputs), **keywords, **bodies)
            except (ReplanRequest, Declined):
                raise
            except Exception as error:
                reraise_signal_exception(error)
                raise _make_node_error(node, inputs, error) from error
            try:
                return self._convert_results(node, results)
            except (TypeError, ValueError) as error:
                reraise_signal_exception(error)
                source = _describe_source(entry.function)
                raise NodeFailed(f"{node.describe(inputs)}: {source} {error}") from error

        return run_node

    def _get_instance(self, entry: OperatorEntry, node: Node, keywords: dict[str, Any]) -> Callable[..., Any]:
        key, instances = (self.name, node.path), self._state.instances
        if key not in instances:
            try:
                instances[key] = entry.function(**keywords)
            except Declined:
                raise
            except Exception as error:
                reraise_signal_exception(error)
                raise _make_node_error(node, None, error) from error
        return instances[key]

    def _convert_input(self, value: Any) -> Any:
        """Upload a host array, read-only because it may be the caller's input or another node's."""
        if isinstance(value, list):
            return list(map(self._convert_input, value))
        is_on_host = isinstance(value, np.ndarray) and self.device.adopt(value) is None
        return self.device.upload(make_read_only(value)) if is_on_host else value

    def _convert_results(self, node: Node, result: Any) -> list[Any]:
        output_count = len(node.outputs)
        has_multiple_results = isinstance(result, tuple) or (isinstance(result, list) and output_count > 1)
        results = result if has_multiple_results else (result,)
        if len(results) < output_count:
            raise ValueError(f"returned {len(results)} outputs; expected {output_count}")
        return [
            self._convert_result(node, index, results[index]) if output.name else None
            for index, output in enumerate(node.outputs)
        ]

    def _convert_result(self, node: Node, index: int, result: Any) -> Any:
        output = node.outputs[index]
        info = output.info
        is_untyped = info.is_tensor and info.dtype is None  # Its type is neither declared nor inferred.
        if not info.is_sparse and (is_untyped or not info.is_tensor):
            if isinstance(result, list):
                return [x if isinstance(x, dict) else self._convert_tensor(x, output) for x in result]
            if isinstance(result, dict) or (result is None and not is_untyped):
                return result
        sparse = to_sparse_tensor(result)
        is_unconstrained = is_untyped and not output.consumers
        if (sparse is not None) != info.is_sparse and not is_unconstrained:
            raise _make_mismatch_error(result, output, "; its sparsity must match the model's declaration")
        if sparse is not None:
            return _validate_tensor(sparse, output)
        tensor = self._convert_tensor(result, output)
        if is_untyped:
            self._record_dtype(node, index, tensor)
        return tensor

    def _convert_tensor(self, result: Any, output: Value) -> Any:
        tensor = _to_host_array(result) if self.device == HOST else self.device.adopt(result)
        if tensor is None:
            raise _make_mismatch_error(result, output, f", an array on the {self.device.kind}")
        return _validate_tensor(tensor, output)

    def _record_dtype(self, node: Node, index: int, tensor: Any) -> None:
        self._state.observed_dtypes[node.path, index] = tensor.dtype
        self._on_new_dtype()


def _validate_tensor(tensor: Any, output: Value) -> Any:
    dtype, shape = output.dtype, output.shape
    if dtype is not None and tensor.dtype != dtype:
        raise _make_mismatch_error(tensor, output)
    # Simplification of later nodes has relied on the inferred shape.
    if shape is not None and (
        len(shape) != len(tensor.shape)
        or any(isinstance(a, int) and a != b for a, b in zip(shape, tensor.shape, strict=True))
    ):
        raise _make_mismatch_error(tensor, output)
    return tensor


def _to_host_array(result: Any) -> np.ndarray | None:
    """Convert to a read-only array, so that the session copies it: the operator may retain its result."""
    if not isinstance(result, np.ndarray | np.generic):
        return None
    array = to_unmasked_array(result, "a result")
    if array.dtype.kind in "SUT":
        array = (array.astype(str) if array.dtype.kind == "S" else array).astype(object)
    elif array.dtype == dtypes.STRING and not all(isinstance(item, str) for item in array.flat):
        raise TypeError("returned an object array with a non-string element; expected only strings")
    return make_read_only(array.astype(array.dtype.newbyteorder("="), copy=False))


def _bind_captures(body: Executable, parameters: list[Value], captured: Sequence[Any]) -> Callable[..., Any]:
    def run_body(*inputs: Any) -> Any:
        if len(inputs) != len(parameters):
            raise TypeError(f"the subgraph got {len(inputs)} inputs; expected {len(parameters)}")
        arrays = [
            np.asarray(x, getattr(x, "dtype", parameter.dtype)) if parameter.info.is_tensor else x
            for x, parameter in zip(inputs, parameters, strict=True)
        ]
        results = body([*arrays, *captured])
        return results[0] if len(results) == 1 else tuple(results)

    return run_body


def _make_node_error(node: Node, inputs: Sequence[Any] | None, error: Exception) -> NodeFailed:
    return NodeFailed(f"{node.describe(inputs)}: {type(error).__name__}: {error}")


def _make_mismatch_error(result: Any, output: Value, suffix: str = "") -> TypeError:
    expected = "a tensor" if output.dtype is None else output.info
    return TypeError(f"returned {describe_value(result)} for '{output.name}'; expected {expected}{suffix}")


def _describe_source(target: Any) -> str:
    """Return the operator's name and source location, which the traceback of an invalid result lacks."""
    name = getattr(target, "__qualname__", repr(target))
    function = target.__call__ if isinstance(target, type) else target
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{name} ({code.co_filename}:{code.co_firstlineno})" if code else name
