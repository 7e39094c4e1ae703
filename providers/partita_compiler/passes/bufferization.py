"""Convert the tensor graph to kernel ops over buffers."""

from collections.abc import Sequence
from dataclasses import dataclass

from partita_compiler.ir import kernel_ops, tensors
from partita_compiler.ir.buffers import Buffer, InputBuffer, OutputBuffer, WeightBuffer
from partita_compiler.ir.kernel_ops import AttentionOp, KernelOp, LoopNest, MatmulOp, Store, TemplateOp, WhileOp
from partita_compiler.ir.printer import format_graph, log_stage
from partita_compiler.ir.provenance import Provenance
from partita_compiler.ir.scalars import IndirectIndex, Read, Rewriter, Scalar, make_accumulator
from partita_compiler.ir.templates import WhileLoop
from partita_compiler.ir.tensors import Attention, Compute, Contraction, Load, SizeEstimator, Template, Tensor
from partita_compiler.passes.fusion import FusionGroup, fuse_tensors
from partita_compiler.passes.layout_assignment import assign_layouts, compute_address, get_axis_order
from partita_compiler.passes.loop_transforms import simplify_loop_nest


def build_program(
    results: Sequence[Tensor], input_count: int, estimate: SizeEstimator, provenance: Provenance | None = None
) -> kernel_ops.Program:
    """Assign layouts, fuse and bufferize the graph whose outputs are `results`."""
    provenance = provenance or Provenance()
    outputs: dict[Tensor, OutputBuffer] = {}
    for tensor in results:
        # Each output is written to its own buffer, in row-major order.
        is_permuted = get_axis_order(tensor) != tuple(range(tensor.rank))
        if isinstance(tensor.source, tensors.Input | tensors.Weight) or is_permuted or tensor in outputs:
            tensor = tensors.copy_tensor(tensor)
        outputs[tensor] = OutputBuffer(tensor.dtype, tensor.size, tensor.shape)
    nonempty_outputs = [tensor for tensor in outputs if 0 not in tensor.shape]
    graph = tensors.sort_topologically(nonempty_outputs)
    assign_layouts(graph, nonempty_outputs, estimate)
    groups, inlined, notes = fuse_tensors(graph, nonempty_outputs, estimate)
    log_stage("tensor graph after layout assignment and fusion", format_graph, nonempty_outputs, provenance, notes)
    bufferizer = _Bufferizer(dict(outputs), inlined, estimate, provenance)
    return kernel_ops.Program(
        list(map(bufferizer.bufferize_group, groups)), input_count, list(outputs.values()), estimate, provenance
    )


def _build_while_op(loop: WhileLoop, resolver: Rewriter, estimate: SizeEstimator, provenance: Provenance) -> WhileOp:
    state = [read for read in map(resolver, loop.loop_state) if isinstance(read, Read)]
    assert len(state) == len(loop.loop_state)
    body = build_program(loop.results, len(state), estimate, provenance)
    # Results go to temporaries first, because later ops in the body may still read the old state.
    temporaries: dict[Buffer, Buffer] = {out: Buffer(out.dtype, out.size) for out in body.outputs}

    def relocate_read(part: Scalar) -> Scalar:
        if isinstance(part, Read) and isinstance(part.buffer, InputBuffer):
            start = state[part.buffer.input_index]
            return Read(start.buffer, start.address + part.address)
        if isinstance(part, Read) and part.buffer in temporaries:
            return Read(temporaries[part.buffer], part.address)
        return part

    body_ops = list(kernel_ops.rewrite_expressions(tuple(body.ops), Rewriter(change=relocate_read)))
    for result_index, result in reversed(list(enumerate(temporaries.values()))):  # The counter is updated last.
        start, axes = state[result_index], tensors.make_axes((result.size,))
        [index], row = tensors.get_indices(axes), start.address
        if result_index >= loop.first_scan_output:
            row += IndirectIndex(state[0], start.buffer.size // result.size).dim * result.size
        body_ops.append(
            LoopNest(tensors.drop_unit_axes(axes), (Store(Read(start.buffer, row + index), Read(result, index)),))
        )
    return WhileOp(resolver(loop.condition), tuple(body_ops), tuple(state))


@dataclass
class _Bufferizer:
    _buffers: dict[Tensor, Buffer]
    _inlined: set[Tensor]
    _estimate_size: SizeEstimator
    _provenance: Provenance

    def _make_read(self, tensor: Tensor, indices: tensors.Indices) -> Read:
        if tensor not in self._buffers:
            match tensor.source:
                case tensors.Input(input_index):
                    buffer: Buffer = InputBuffer(tensor.dtype, tensor.size, input_index)
                case tensors.Weight(array):
                    buffer = WeightBuffer(tensor.dtype, tensor.size, array, get_axis_order(tensor))
                case _:
                    buffer = Buffer(tensor.dtype, tensor.size)
            self._buffers[tensor] = buffer
        return Read(self._buffers[tensor], compute_address(tensor, indices))

    def bufferize_group(self, group: FusionGroup) -> KernelOp:
        origin_ids = [group.root.origin_id, (group.matmul or group.root).origin_id]
        op = self._build_op(group, origin_ids)
        op.origin_ids.extend(origin_ids)
        for inner in op.body if isinstance(op, WhileOp) else ():
            if not inner.origin_ids:  # The copies between iterations belong to the loop node.
                inner.origin_ids.extend(origin_ids)
        return op

    def _build_op(self, group: FusionGroup, origin_ids: list[int]) -> KernelOp:
        def resolve_load(part: Scalar) -> Scalar:
            if not isinstance(part, Load):
                return part
            if part.tensor is group.matmul:
                return make_accumulator(part.dtype)
            if isinstance(part.tensor.source, Compute) and part.tensor in self._inlined:
                origin_ids.append(part.tensor.origin_id)
                return resolver(part.tensor.source.substitute_indices(part.indices))
            return self._make_read(part.tensor, part.indices)

        resolver = Rewriter(change=resolve_load)
        root, anchor = group.root, group.matmul or group.root
        source = anchor.source
        if isinstance(source, WhileLoop):
            return _build_while_op(source, resolver, self._estimate_size, self._provenance)
        assert isinstance(source, Compute | Contraction | Attention | Template)
        indices = tensors.get_indices(source.axes)
        if root.shape != anchor.shape:
            indices = tuple(tensors.reshape_indices(indices, anchor.shape, root.shape))
        target = self._make_read(root, indices)
        if isinstance(source, Template):
            return TemplateOp(kernel_ops.rewrite_expressions(source, resolver), target)
        if isinstance(source, Attention):
            return AttentionOp(kernel_ops.rewrite_expressions(source, resolver), target)
        value = (
            resolver(root.source.substitute_indices(indices))
            if isinstance(root.source, Compute)
            else make_accumulator(anchor.dtype)
        )
        axes = tensors.drop_unit_axes([source.axes[axis] for axis in get_axis_order(anchor)])
        if isinstance(source, Compute):
            return simplify_loop_nest(LoopNest(axes, (Store(target, value),)))
        left, right = source.left.symbols, source.right.symbols
        return MatmulOp(
            batch=tuple(axis for axis in axes if axis in left and axis in right),
            rows=tuple(axis for axis in axes if axis not in right),
            columns=tuple(axis for axis in axes if axis in right and axis not in left),
            reduction_axes=source.reduction_axes,
            left=resolver(source.left),
            right=resolver(source.right),
            store=Store(target, value),
            convolution=kernel_ops.rewrite_expressions(source.convolution, resolver),
            nbits_weight=source.nbits_weight,
        )
