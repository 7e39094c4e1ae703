"""Lower a region to a tensor graph, for all inputs that pass the same guards as the example inputs."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Dim, Undecided, guard_equal
from partita.ir.graph import Node, Value
from partita.ir.keys import make_info_key, make_operation_key
from partita.ir.value_info import MAX_SYMBOLIC_ELEMENTS, ValueInfo
from partita.operators.inference.outputs import INVALID_NODE_ERRORS, infer_exact_outputs, list_shape_inputs
from partita.provider import Declined, Region
from partita.utils.signals import reraise_signal_exception
from partita_compiler.frontend.guards import Guards
from partita_compiler.frontend.if_inlining import inline_branches
from partita_compiler.frontend.loop_tracing import LoopTracer
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.provenance import Provenance
from partita_compiler.ir.tensors import Input, Tensor
from partita_compiler.lowering import LOWERINGS


class InvalidInputs(Exception):
    """A node appears invalid for these inputs. The reference provider decides whether it is."""

    def __init__(self, node: Node, cause: Exception) -> None:
        super().__init__(str(cause) or type(cause).__name__)
        self.node = node


def is_symbolic(value: Value, array: Any) -> bool:
    """Return whether the elements of the input `value` become symbols."""
    return value.is_shape_input and array.dtype.kind in "iu" and array.size <= MAX_SYMBOLIC_ELEMENTS


def is_specialized(value: Value, array: Any) -> bool:
    """Return whether a specialization is valid only for the current elements of the input `value`."""
    return value.is_shape_input and array.dtype.kind not in "iu" and array.size <= MAX_SYMBOLIC_ELEMENTS


def compute_input_key(region: Region, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], ...]:
    """Return the properties of `inputs` that a specialization requires to be equal, as opposed to guarding them."""
    return tuple(
        (array.dtype, array.ndim, is_symbolic(value, array) and array.size)
        + ((array.tobytes(),) if is_specialized(value, array) else ())
        for value, array in zip(region.inputs, inputs, strict=True)
    )


def collect_input_sizes(region: Region, inputs: Sequence[Any]) -> list[int]:
    """Return the integers that guards are evaluated on: input dimensions and symbolic input elements."""
    sizes: list[int] = []
    for value, array in zip(region.inputs, inputs, strict=True):
        sizes += array.shape
        if is_symbolic(value, array):
            sizes += array.ravel().tolist()
    return sizes


class Tracer:
    def __init__(self, region: Region, inputs: Sequence[Any]) -> None:
        self._region = region
        self.guards = Guards(region.provider.settings.is_deterministic)
        self._input_infos = list(map(self._create_input_info, region.inputs, inputs))
        self._value_infos: dict[Value, ValueInfo] = {}
        self._tensors: dict[Value, Tensor] = {}
        self.loop_bodies: list[list[Tensor]] = []  # The outputs of each loop body's graph.
        self.provenance = Provenance()
        self._upcast_tensors: dict[Tensor, Tensor] = {}
        self._resolved: dict[tuple[ValueInfo, int], ValueInfo] = {}
        self._sizes: dict[Dim, Dim] = {}
        self._inferred: dict[Hashable, tuple[list[ValueInfo | None], list[ValueInfo]]] = {}

    def trace_region(self) -> list[Tensor]:
        """Return the region's output tensors. The first pass only discovers which sizes are equal."""
        if self.guards.has_symbols:
            self._run_pass(is_lowering=False)
        self.guards.finish_solving()
        self._run_pass(is_lowering=True)
        self.provenance.begin_node(None)
        return list(map(self._get_tensor, self._region.outputs))

    def _create_input_info(self, value: Value, array: Any) -> ValueInfo:
        declared = value.shape if len(value.shape or ()) == len(array.shape) else None
        is_known = is_symbolic(value, array) or is_specialized(value, array)
        # An empty axis becomes a constant, so that no kernel has to handle one.
        shape = tuple(
            self.guards.add_input_size(size, 1, is_known or size in (0, declared and declared[axis]))
            for axis, size in enumerate(array.shape)
        )
        if is_symbolic(value, array):
            elements = [self.guards.add_input_size(number, None) for number in array.ravel().tolist()]
            return ValueInfo.from_dims(np.array(elements, object).reshape(array.shape), array.dtype)
        return ValueInfo.from_array(np.array(array)) if is_known else ValueInfo(array.dtype, shape)

    def _run_pass(self, is_lowering: bool) -> None:
        self._value_infos = dict(zip(self._region.inputs, self._input_infos, strict=True))
        self._sizes.clear()
        self._inferred.clear()
        for index, value in enumerate(self._region.inputs):
            if is_lowering and (info := self._get_value_info(value)).known_value is None:
                self._tensors[value] = Tensor(_require_dtype(info), info.dims, Input(index))
        self._trace_nodes(self._region.nodes, is_lowering)

    def _trace_nodes(self, nodes: Sequence[Node], is_lowering: bool) -> None:
        for node in inline_branches(nodes, self._get_value_info):
            try:
                if node.operator in ("Loop", "Scan"):
                    self._trace_loop(node, is_lowering)
                    continue
                outputs = self._infer_outputs(node)
                self._value_infos.update(zip(node.outputs, outputs, strict=True))
                if is_lowering and any(info.known_value is None for info in outputs):
                    self._tensors.update(zip(node.outputs, self._lower_node(node, outputs), strict=False))
            except (Undecided, *INVALID_NODE_ERRORS) as error:
                reraise_signal_exception(error)
                raise InvalidInputs(node, error) from error

    def _infer_outputs(self, node: Node) -> list[ValueInfo]:
        """Infer the node's outputs, with memoization: a repeated layer needs no guard beyond those of the first."""
        inputs = [self._get_value_info(value) if value else None for value in node.inputs]
        key = make_operation_key(node), *[info and make_info_key(info) for info in inputs]
        if (known := self._inferred.get(key)) is None:
            for index in list_shape_inputs(node):
                if (shape_input := inputs[index]) and shape_input.known_value is None and 0 not in shape_input.dims:
                    raise Declined("its output shape depends on data", [node])
            outputs = infer_exact_outputs(node, inputs, self._region.reference)
            known = self._inferred[key] = inputs, list(map(self._guard_sizes, outputs))
        return known[1]

    def _trace_loop(self, node: Node, is_lowering: bool) -> None:
        loop, outer = LoopTracer(node, self._get_value_info), self._tensors
        self._value_infos.update(loop.infer_body_inputs())
        self.provenance.begin_node(node)
        self._tensors = loop.enter_body(self._get_tensor) if is_lowering else {}
        try:
            self._trace_nodes(loop.body.nodes, is_lowering)
        except Declined as declined:  # As a separate region, the body would have concrete input values.
            raise Declined(f"in its body, {declined}", [node]) from None
        self._value_infos.update(zip(node.outputs, loop.infer_outputs(), strict=True))
        self.provenance.begin_node(node)
        results = loop.build_body_results(self._get_tensor) if is_lowering else []
        self._tensors = outer
        if is_lowering:
            self.loop_bodies.append(results)
            outer.update(zip(node.outputs, loop.exit_body(results, self._get_tensor), strict=True))

    def _get_value_info(self, value: Value) -> ValueInfo:
        info = self._value_infos.get(value) or value.info
        if info.constant is not None or not self.guards.elimination_count:
            return info
        key = info, self.guards.elimination_count
        if key not in self._resolved:
            self._resolved[key] = self._resolve_symbols(info)
        return self._resolved[key]

    def _resolve_symbols(self, info: ValueInfo) -> ValueInfo:
        sizes = info.dims if info.known_value is None else tuple(info.known_value.flat)
        if (resolved := tuple(map(self.guards.resolve_dim, sizes))) == sizes:
            return info
        if info.known_value is None:
            return ValueInfo(info.dtype, resolved)
        return ValueInfo.from_dims(np.array(resolved, object).reshape(info.known_value.shape), _require_dtype(info))

    def _guard_sizes(self, info: ValueInfo) -> ValueInfo:
        """Guard each size to be either positive or the constant 0."""
        for size in info.dims:
            if size not in self._sizes:
                if size < 0:
                    raise ValueError(f"the shape {list(info.dims)} has a negative size")
                self._sizes[size] = 0 if guard_equal(size, 0) else size
        shape = tuple(map(self._sizes.__getitem__, info.dims))
        if 0 in shape and all(isinstance(size, int) for size in shape):
            return ValueInfo.from_array(np.empty(tuple(map(int, shape)), info.dtype))
        return info if shape == info.shape else ValueInfo(info.dtype, shape, info.known_value)

    def _get_tensor(self, value: Value) -> Tensor:
        if value not in self._tensors:
            info = self._get_value_info(value)
            constant = info.constant
            self._tensors[value] = _make_size_tensor(info) if constant is None else tensors.make_weight(constant)
            if (node := value.dequantized_by) and node.reads[0].dtype in (np.int8, np.uint8):
                self._tensors[value].quantized = self._lower_node(node, [info])[0].quantized
        return self._tensors[value]

    def _upcast_tensor(self, tensor: Tensor) -> Tensor:
        """Return the float32 copy of `tensor`, which all its consumers share."""
        if tensor not in self._upcast_tensors:
            self._upcast_tensors[tensor] = tensors.cast_tensor(tensor, dtypes.FLOAT32)
        return self._upcast_tensors[tensor]

    def _lower_node(self, node: Node, outputs: list[ValueInfo]) -> list[Tensor]:
        self.provenance.begin_node(node)
        if all(0 in info.dims for info in outputs):
            return [_make_zeros(info) for info in outputs]
        entry = LOWERINGS.find_entry(node)
        assert entry is not None
        shape_input_indices, needs_upcast = list_shape_inputs(node), entry.traits.needs_widening(node)
        operands: list[Any] = []
        for index, value in enumerate(node.inputs):
            if value is None or index in shape_input_indices:
                operands.append(value and self._get_value_info(value))
            elif needs_upcast and value.dtype in dtypes.FLOATS_16BIT:
                operands.append(self._upcast_tensor(self._get_tensor(value)))
            else:
                operands.append(self._get_tensor(value))
        first = outputs[0]
        if needs_upcast and first.dtype in dtypes.FLOATS_16BIT:
            first = ValueInfo(dtypes.FLOAT32, first.shape)
        provider_attributes = {name: getattr(self._region.provider, name) for name in entry.traits.provider_attributes}
        results = entry.function(first, *operands, **entry.get_keywords(node), **provider_attributes)
        results = results if isinstance(results, list) else [results]
        return [
            _make_zeros(info) if 0 in info.dims else _conform_tensor(results[index], info)
            for index, info in enumerate(outputs)
        ]


def _require_dtype(info: ValueInfo) -> np.dtype:
    if info.dtype is None:
        raise Undecided
    return info.dtype


def _make_zeros(info: ValueInfo) -> Tensor:
    return tensors.compute_tensor(info.dims, lambda _: scalars.make_literal(0, _require_dtype(info)))


def _conform_tensor(tensor: Tensor, info: ValueInfo) -> Tensor:
    """Cast and reshape a lowering's result, which may still be float32 or have extra axes of size 1."""
    if tensor.shape != info.shape and not guard_equal(tensor.size, tensors.multiply_dims(info.dims)):
        raise ValueError(f"the lowered tensor has shape {list(tensor.shape)}; expected {list(info.dims)}")
    return tensors.reshape_tensor(tensors.cast_tensor(tensor, _require_dtype(info)), info.dims)


def _make_size_tensor(info: ValueInfo) -> Tensor:
    """Return a tensor whose elements are the symbolic sizes in `info`."""
    assert info.known_value is not None
    *leading, last = (scalars.make_cast(scalars.Index(dim), _require_dtype(info)) for dim in info.known_value.flat)

    def compute_element(indices: tensors.Indices) -> scalars.Scalar:
        result = last
        for index, entry in reversed(list(enumerate(leading))):
            result = scalars.make_branch(index - tensors.linearize_index(indices, info.dims), entry, result)
        return result

    return tensors.compute_tensor(info.dims, compute_element)
