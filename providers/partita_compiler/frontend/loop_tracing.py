"""Lower Loop and Scan to a `WhileLoop`, if the loop-carried values keep their shapes."""

from collections.abc import Callable, Sequence

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Dim, guard_equal
from partita.ir.graph import Graph, Node, Value
from partita.ir.value_info import ValueInfo, get_scalar
from partita.operators.geometry import shape_ops
from partita.provider import Declined
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import Apply, Index, IndirectIndex, Scalar
from partita_compiler.ir.templates import WhileLoop
from partita_compiler.ir.tensors import Input, Load, Tensor, compute_tensor

ScanAxis = tuple[int, int]  # The axis along which a tensor is scanned, and whether in reverse.


def _parse_scan_axes(node: Node, kind: str, ranks: Sequence[int]) -> list[ScanAxis]:
    count = len(ranks)
    axes, directions = (node.attributes.get(f"scan_{kind}_{name}") or [0] * count for name in ("axes", "directions"))
    if len(axes) != count or not set(directions) <= {0, 1}:
        raise ValueError(f"scan {kind}s have axes {axes} and directions {directions}; expected {count} axes and 0 or 1")
    return list(zip(map(shape_ops.normalize_axis, axes, ranks), directions, strict=True))


def _is_constant_true(info: ValueInfo) -> bool:
    return info.constant is not None and info.constant.ravel().tolist() == [True]


def _copy_row_major(x: Tensor) -> Tensor:
    return tensors.copy_tensor(x, range(x.rank))


def _make_constant(shape: Sequence[Dim], value: int, dtype: np.dtype) -> Tensor:
    return compute_tensor(tuple(shape), lambda _: scalars.make_literal(value, dtype))


class LoopTracer:
    """Traces one Loop or Scan node. The tracer calls `enter_body`, lowers the body's nodes, then calls `exit_body`."""

    def __init__(self, node: Node, get_value_info: Callable[[Value], ValueInfo]) -> None:
        self._node, self._get_value_info = node, get_value_info
        self.body: Graph = node.attributes["body"]
        self._is_loop = node.op_type == "Loop"
        header = (*node.inputs, None, None) if self._is_loop else (None, None)
        self._max_trip_count, self._condition = header[0], header[1]
        inputs = [value for value in node.inputs[2 * self._is_loop :] if value]
        carried_count = len(inputs) - node.attributes.get("num_scan_inputs", 0)
        self._initial, self._scanned = inputs[:carried_count], inputs[carried_count:]
        self._body_inputs = self.body.inputs[2 * self._is_loop :]
        self._body_outputs = self.body.outputs[self._is_loop :]
        has_valid_inputs = len(self.body.inputs) == len(inputs) + 2 * self._is_loop
        if not has_valid_inputs or not 0 <= carried_count <= len(node.outputs) == len(self._body_outputs):
            raise ValueError(
                f"body has {len(self.body.inputs)} inputs and {len(self.body.outputs)} outputs, unlike the node"
            )
        if empty_names := [value.name for value in inputs if 0 in get_value_info(value).dims]:
            raise Declined(f"its input '{empty_names[0]}' is empty", [node])
        self._input_scan_axes = _parse_scan_axes(node, "input", [get_value_info(x).rank for x in self._scanned])
        self._trip_count = self._infer_trip_count()
        self._captured: list[Tensor] = []

    def _infer_trip_count(self) -> Dim | None:
        """Return the maximum number of iterations, or None if it does not follow from shapes."""
        if self._is_loop:
            is_known = self._max_trip_count and self._get_value_info(self._max_trip_count).known_value is not None
            return get_scalar(self._get_value_info(self._max_trip_count)) if self._max_trip_count and is_known else None
        pairs = zip(self._scanned, self._input_scan_axes, strict=True)
        first, *others = (self._get_value_info(x).dims[axis] for x, (axis, _) in pairs)
        if not all(guard_equal(first, other) for other in others):
            raise ValueError(f"scan inputs have lengths {[first, *others]}; expected equal lengths")
        return first

    def infer_body_inputs(self) -> dict[Value, ValueInfo]:
        infos = [ValueInfo(value.dtype, self._get_value_info(value).dims) for value in self._initial]
        for x, (axis, _) in zip(self._scanned, self._input_scan_axes, strict=True):
            shape = self._get_value_info(x).dims
            infos.append(ValueInfo(x.dtype, (*shape[:axis], *shape[axis + 1 :])))
        if self._is_loop:
            counter, condition = (value.info for value in self.body.inputs[:2])
            infos[:0] = counter, ValueInfo.from_array(np.array(True, ndmin=condition.rank))
        return dict(zip(self.body.inputs, infos, strict=True))

    def infer_outputs(self) -> list[ValueInfo]:
        """Infer the node's outputs. The body must have been traced."""
        infos = [ValueInfo(value.dtype, self._get_value_info(value).dims) for value in self._body_outputs]
        for value, final_info in zip(self._initial, infos, strict=False):
            initial_info = self._get_value_info(value)
            if initial_info.rank != final_info.rank or not all(map(guard_equal, initial_info.dims, final_info.dims)):
                change = f"from {list(initial_info.dims)} to {list(final_info.dims)}"
                raise Declined(f"a loop-carried value changes shape {change}", [self._node])
            if initial_info.dtype != final_info.dtype:
                raise ValueError(f"a loop-carried value changes dtype from {initial_info.dtype} to {final_info.dtype}")
        rows = infos[len(self._initial) :]
        if rows and (self._trip_count is None or self._may_exit_early() or self._trip_count < 1):
            raise Declined("the length of its scan outputs depends on data, or is 0", [self._node])
        if any(0 in row.dims for row in rows):
            raise Declined("a scan output is empty", [self._node])
        for position, (axis, _) in enumerate(self._get_output_scan_axes(), len(self._initial)):
            shape = list(infos[position].dims)
            shape.insert(axis, self._trip_count or 0)
            infos[position] = ValueInfo(infos[position].dtype, tuple(shape))
        return infos

    def _get_output_scan_axes(self) -> list[ScanAxis]:
        ranks = [self._get_value_info(row).rank + 1 for row in self._body_outputs[len(self._initial) :]]
        return _parse_scan_axes(self._node, "output", ranks)

    def _may_exit_early(self) -> bool:
        conditions = filter(None, [self._condition, self.body.outputs[0]])
        return self._is_loop and not all(_is_constant_true(self._get_value_info(value)) for value in conditions)

    def enter_body(self, outer: Callable[[Value], Tensor]) -> dict[Value, Tensor]:
        """Return the tensors for the body's inputs and captured values."""

        def make_placeholder(x: Tensor, position: int) -> Tensor:
            return Tensor(x.dtype, x.shape, Input(position))

        def capture_tensor(x: Tensor) -> Tensor:
            if 0 in x.shape:
                return x
            self._captured.append(x if isinstance(x.source, Input) else _copy_row_major(x))
            # After the counter, the condition, and a tensor for each result.
            return make_placeholder(x, 1 + len(self._body_outputs) + len(self._captured))

        self._counter = make_placeholder(_make_constant((), 0, dtypes.INT64), 0)
        captures = [value for value in self.body.captures if self._get_value_info(value).known_value is None]
        inner = {value: capture_tensor(outer(value)) for value in captures}
        inputs = [make_placeholder(outer(value), 2 + k) for k, value in enumerate(self._initial)]
        for value, scan_axis in zip(self._scanned, self._input_scan_axes, strict=True):
            inputs.append(self._slice_scan_input(capture_tensor(outer(value)), scan_axis))
        if self._is_loop:
            counter = self.body.inputs[0]
            inner[counter] = tensors.reshape_tensor(self._counter, counter.info.dims)
        return inner | dict(zip(self._body_inputs, inputs, strict=True))

    def _slice_scan_input(self, x: Tensor, scan_axis: ScanAxis) -> Tensor:
        axis, is_reversed = scan_axis
        iteration = IndirectIndex(self._counter.load_scalar(), x.shape[axis]).dim
        index = x.shape[axis] - 1 - iteration if is_reversed else iteration
        shape = (*x.shape[:axis], *x.shape[axis + 1 :])
        return compute_tensor(shape, lambda i: x[[*i[:axis], index, *i[axis:]]])

    def build_body_results(self, inner: Callable[[Value], Tensor]) -> list[Tensor]:
        """Return the results of one iteration: the counter, the condition, and the body's other outputs."""
        counter = compute_tensor((), lambda _: self._counter.load_scalar() + 1)
        condition = self._make_condition(self.body.outputs[0] if self._is_loop else None, inner)
        return [counter, condition, *map(inner, self._body_outputs)]

    @staticmethod
    def _make_condition(value: Value | None, get_tensor: Callable[[Value], Tensor]) -> Tensor:
        flag = get_tensor(value).load_scalar() if value else scalars.make_literal(True, dtypes.BOOL)
        return compute_tensor((), lambda _: scalars.make_cast(flag, dtypes.BOOL))

    def exit_body(self, results: list[Tensor], outer: Callable[[Value], Tensor]) -> list[Tensor]:
        """Build the `WhileLoop`, and return the node's outputs."""
        first_scan_output = 2 + len(self._initial)
        starts = [_make_constant((), 0, dtypes.INT64), self._make_condition(self._condition, outer)]
        starts += map(outer, self._initial)
        starts += [_make_constant((self._trip_count or 0, *x.shape), 0, x.dtype) for x in results[first_scan_output:]]
        counter, condition, *state = variables = list(map(_copy_row_major, starts))
        continues = condition.load_scalar()
        if self._max_trip_count or self._trip_count is not None:
            limit = outer(self._max_trip_count).load_scalar() if self._max_trip_count else Index(self._trip_count or 0)
            is_below_limit = counter.load_scalar() < scalars.make_cast(limit, dtypes.INT64)
            continues = scalars.apply_function("and", continues, is_below_limit)
        loop_state = tuple(Load(x, (0,) * x.rank) for x in (*variables, *self._captured))
        done = Tensor(dtypes.BOOL, (), WhileLoop((), continues, loop_state, results, first_scan_output))

        def read_result(x: Tensor, scan_axis: ScanAxis | None) -> Tensor:
            def compute_element(indices: tensors.Indices) -> Scalar:
                i = list(indices)
                if scan_axis:
                    iteration = i.pop(scan_axis[0])
                    i.insert(0, x.shape[0] - 1 - iteration if scan_axis[1] else iteration)
                return Apply("after", (done.load_scalar(), x[i]), x.dtype)

            shape = list(x.shape)
            if scan_axis:
                shape.insert(scan_axis[0], shape.pop(0))
            return compute_tensor(tuple(shape), compute_element)

        return list(map(read_result, state, [*(None for _ in self._initial), *self._get_output_scan_axes()]))
