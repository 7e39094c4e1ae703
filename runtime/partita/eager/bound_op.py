"""`create_op`: an operator bound to attributes that are validated once, for repeated calls."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from cachetools import LRUCache
from onnx import helper

from partita.api.ort_value import OrtValue
from partita.eager import resolution
from partita.eager.attributes import convert_attributes
from partita.eager.operands import DeviceResolver, infer_input_types
from partita.errors import InvalidArgument, InvalidGraph
from partita.operators.schemas import get_schema
from partita.options import SessionOptions
from partita.planning.placement import NodePlacement
from partita.provider import HOST, Device
from partita.session import InferenceSession
from partita.utils.locks import create_lock

_MAX_SESSIONS = 64  # One for each combination of dtypes and ranks.
_SCALAR_TYPES = {type(None), bool, int, float, np.float32, np.float64, np.int64}
_Option = onnx.defs.OpSchema.FormalParameterOption


def create_op(
    name: str,
    /,
    *,
    domain: str | None = None,
    opset: int | None = None,
    outputs: int | None = None,
    options: SessionOptions | None = None,
    **attributes: Any,
) -> "BoundOp":
    """Validate an operator's attributes, and return a function of its inputs.

    `outputs` is the number of results to compute. `options` supplies providers, threads and custom operators, as it
    does for a session.
    """
    if not isinstance(name, str):
        raise InvalidArgument(f"name is {name!r}; expected a string")
    if not isinstance(options, SessionOptions | None):
        raise InvalidArgument(f"options has type {type(options).__name__}; expected SessionOptions or None")
    options = replace(options or SessionOptions())
    operator = resolution.resolve_operator(name, domain, opset, options)
    return BoundOp(operator, convert_attributes(operator, attributes), outputs, options)


class BoundOp:
    """An operator with bound attributes. It is thread-safe, and the caller owns its results."""

    def __init__(
        self,
        operator: resolution.ResolvedOperator,
        attributes: list[onnx.AttributeProto],
        output_count: int | None,
        options: SessionOptions,
    ) -> None:
        self._operator, self._attributes, self._options = operator, attributes, options
        self._schema: Any = None
        if operator.custom_target is None:
            self._schema = get_schema(operator.domain, operator.name, operator.opset)
        self._output_count = (
            self._infer_output_count() if output_count is None else self._check_output_count(output_count)
        )
        self._device_resolver = DeviceResolver(options.providers)
        self._sessions: LRUCache[Hashable, InferenceSession] = LRUCache(_MAX_SESSIONS)
        # For calls with only arrays and scalars: the session's `run`, and the index and name of each input.
        self._fast_paths: dict[Hashable, tuple[Callable[..., list[Any]], list[tuple[int, str]]]] = {}
        self._lock = create_lock()

    def __call__(self, *inputs: Any) -> Any:
        key: Any = ()
        for x in inputs:
            if type(x) is np.ndarray:
                key += x.dtype, x.ndim
            elif type(x) in _SCALAR_TYPES:
                key += (type(x),)
            else:
                return self._run_slow_path(inputs)
        if (fast_path := self._fast_paths.get(key)) is None:
            return self._run_slow_path(inputs, key)
        run, names = fast_path
        feeds = {}
        for index, name in names:  # Faster than zip for few inputs.
            feeds[name] = inputs[index]
        results = run(None, feeds)
        return results[0] if len(results) == 1 else tuple(results)

    def placement(self, *inputs: Any) -> NodePlacement:
        """Return the placement record of a call with `inputs`."""
        session, _ = self._get_session([self._device_resolver.wrap_input(x) for x in inputs])
        return session.placement()[0]

    def __repr__(self) -> str:
        return f"<{self._operator}>"

    def _run_slow_path(self, inputs: Sequence[Any], key: Hashable = None) -> Any:
        values = [self._device_resolver.wrap_input(x) for x in inputs]
        session, device = self._get_session(values)
        names = [(i, _get_input_name(i)) for i, value in enumerate(values) if value.has_value()]
        if key is not None and self._output_count:
            self._fast_paths[key] = session.run, names
        feeds = {name: values[index] for index, name in names}
        if device == HOST:
            results = list(map(OrtValue, session.run(None, feeds)))
        else:
            results = [_move_to_device(value, device) for value in session.run_with_ort_values(None, feeds)]
        is_wrapped = any(isinstance(x, OrtValue) for x in inputs)
        outputs = tuple(value if is_wrapped else value.buffer for value in results)
        return outputs[0] if len(outputs) == 1 else outputs

    def _get_session(self, values: Sequence[OrtValue]) -> tuple[InferenceSession, Device]:
        device = next((value.device for value in values if value.device != HOST), HOST)
        inputs = [value.buffer for value in values]
        while inputs and inputs[-1] is None:
            inputs.pop()
        self._check_inputs(inputs)
        types = infer_input_types(inputs, self._schema)
        output_count = self._output_count or self._count_split_outputs(inputs)
        key = device, output_count, *(type_proto and type_proto.SerializeToString() for type_proto in types)
        with self._lock:
            if key not in self._sessions:
                if len(self._sessions) == _MAX_SESSIONS:
                    self._fast_paths.clear()  # They would keep the evicted session alive.
                self._sessions[key] = self._create_session(types, output_count, device)
            return self._sessions[key], device

    def _create_session(
        self, types: list[onnx.TypeProto | None], output_count: int, device: Device
    ) -> InferenceSession:
        operator = self._operator
        names = [_get_input_name(i) if type_proto else "" for i, type_proto in enumerate(types)]
        results = [onnx.ValueInfoProto(name=f"output {i}") for i in range(output_count)]
        node = helper.make_node(operator.name, names, [r.name for r in results], operator.name, domain=operator.domain)
        node.attribute.extend(self._attributes)
        declared = [helper.make_value_info(n, t) for n, t in zip(names, types, strict=True) if t]
        opsets = {"": resolution.get_latest_opset(""), operator.domain: operator.opset}
        model = helper.make_model(
            helper.make_graph([node], operator.name, declared, results),
            opset_imports=[helper.make_opsetid(*item) for item in opsets.items()],
        )
        providers = operator.providers
        if device != HOST:
            providers = [self._device_resolver.get_provider(device), *providers]
        try:
            return InferenceSession(model, self._options, providers)
        except InvalidGraph as error:  # The caller passed arguments, not a graph.
            raise InvalidArgument(str(error)) from error

    def _check_inputs(self, inputs: Sequence[Any]) -> None:
        if (schema := self._schema) is None:
            return
        if len(inputs) > schema.max_input:
            raise InvalidArgument(f"{self._operator} got {len(inputs)} inputs; expected at most {schema.max_input}")
        for index, parameter in enumerate(schema.inputs):
            is_absent = index >= len(inputs) or inputs[index] is None
            is_required = parameter.option != _Option.Optional and index < schema.min_input
            if is_absent and is_required:
                raise InvalidArgument(f"{self._operator} requires input {index}, {parameter.name!r}")

    def _check_output_count(self, count: int) -> int:
        min_count, max_count = (self._schema.min_output, self._schema.max_output) if self._schema else (1, 2**31)
        if not isinstance(count, int) or not max(min_count, 1) <= count <= max_count:
            raise InvalidArgument(
                f"outputs is {count!r}; expected {max(min_count, 1)} to {max_count} for {self._operator}"
            )
        return count

    def _infer_output_count(self) -> int:
        """Count the required outputs, or all if all are optional. Return 0 if the count depends on the inputs."""
        if self._schema is None:
            return 1
        options = [parameter.option for parameter in self._schema.outputs]
        if _Option.Variadic not in options:
            return options.count(_Option.Single) or len(options)
        attributes = {item.name: helper.get_attribute_value(item) for item in self._attributes}
        if self._operator.name == "Split":
            return attributes.get("num_outputs") or len(attributes.get("split", ()))
        if body := attributes.get("body") or attributes.get("then_branch"):
            return len(body.output) - (self._operator.name == "Loop")  # Excluding the loop condition.
        raise InvalidArgument(f"{self._operator} has a variable number of outputs; specify it with outputs=")

    def _count_split_outputs(self, inputs: Sequence[Any]) -> int:
        if len(inputs) < 2:
            raise InvalidArgument("Split requires the `split` input, num_outputs= or outputs=")
        return max((*np.shape(inputs[1]), 1))


def _get_input_name(index: int) -> str:
    return f"input {index}"


def _move_to_device(value: OrtValue, device: Device) -> OrtValue:
    """Upload a numeric result that a fallback provider computed on the host."""
    is_numeric = isinstance(value.buffer, np.ndarray) and not value.buffer.dtype.hasobject
    return OrtValue(device.upload(value.buffer), device) if is_numeric else value
