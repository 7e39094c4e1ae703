"""Remove a concatenation's copy by having the producers of its inputs write directly into its result."""

from collections.abc import Iterator, Sequence

from partita.ir import dims
from partita.ir.dims import Dim, Symbol
from partita_compiler.ir import kernel_ops, scalars
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.kernel_ops import KernelOp, LoopNest, MatmulOp
from partita_compiler.ir.printer import format_ops, log_stage
from partita_compiler.ir.provenance import Provenance
from partita_compiler.ir.scalars import Branch, Read, Rewriter, Scalar
from partita_compiler.ir.tensors import get_extents, get_indices, linearize_index
from partita_compiler.passes.loop_transforms import iterate_quotients, simplify_loop_nest

_MIN_INPUT_WIDTH = 8  # A narrower input would prevent its producer from storing whole vectors.


def eliminate_concats(ops: Sequence[KernelOp]) -> list[KernelOp]:
    """Eliminate concatenations along the innermost axis in memory, such as channels."""
    result, op_index = list(ops), 0
    while op_index < len(result):
        if (shorter := _eliminate_concat(result, op_index)) is None:
            op_index += 1
        else:
            result = shorter
    if len(result) < len(ops):
        log_stage("kernel IR after concat elimination", format_ops, result, Provenance())
    return result


def _eliminate_concat(ops: list[KernelOp], op_index: int) -> list[KernelOp] | None:
    copy = ops[op_index]
    if not isinstance(copy, LoopNest) or not (spans := _match_concat(copy)):
        return None
    output, output_width = copy.stores[0].target.buffer, get_extents(copy.axes)[-1]

    def redirect_read(part: Scalar) -> Scalar:
        if not isinstance(part, Read) or part.buffer not in spans:
            return part
        start, width = spans[part.buffer]
        return Read(output, part.address + part.address // width * (output_width - width) + start)

    result, written = [], []
    for op in (*ops[:op_index], *ops[op_index + 1 :]):
        parts = scalars.iterate_subexpressions(*kernel_ops.iterate_expressions(op))
        accessed = {part.buffer for part in parts if isinstance(part, Read)}
        if output in accessed or not accessed.isdisjoint(spans):
            if not isinstance(op, LoopNest | MatmulOp):
                return None
            stores = op.stores if isinstance(op, LoopNest) else [op.store]
            written += [store.target.buffer for store in stores]
        if not accessed.isdisjoint(spans):
            rewritten = kernel_ops.rewrite_expressions(op, Rewriter(change=redirect_read))
            rewritten = simplify_loop_nest(rewritten) if isinstance(rewritten, LoopNest) else rewritten
            if _count_divisions(rewritten) > _count_divisions(op):
                return None
            op = rewritten
        result.append(op)
    is_written_once = output not in written and all(written.count(part) == 1 for part in spans)
    return result if is_written_once else None


def _count_divisions(op: KernelOp) -> int:
    quotients = {quotient for index in kernel_ops.collect_indices(op) for quotient in iterate_quotients(index)}
    return sum(quotient.division_nesting > 0 for quotient in quotients)


def _match_concat(loop_nest: LoopNest) -> dict[Buffer, tuple[int, int]]:
    """Return each input's start and width if `loop_nest` only concatenates entire intermediate buffers."""
    if len(loop_nest.stores) != 1 or len(loop_nest.axes) < 2:
        return {}
    (store,), last = loop_nest.stores, loop_nest.axes[-1]
    if not isinstance(store.value, Branch) or not isinstance(last.extent, int):
        return {}
    *outer, output_width = get_extents(loop_nest.axes)
    row, rows = linearize_index(get_indices(loop_nest.axes[:-1]), tuple(outer)), dims.multiply_dims(outer)

    def match_buffer(read: Scalar, start: int, width: Dim) -> Buffer | None:
        if isinstance(read, Read) and type(read.buffer) is Buffer:
            is_dense = read.address == row * width + last.dim - start
            return read.buffer if is_dense and read.buffer.size == rows * width else None
        return None

    spans = {}
    for value, start, end in _iterate_segments(store.value, last, 0, last.extent):
        buffer = match_buffer(value, start, end - start)
        if buffer is None or buffer in spans or end - start < _MIN_INPUT_WIDTH:
            return {}
        spans[buffer] = start, end - start
    return spans if match_buffer(store.target, 0, output_width) else {}


def _iterate_segments(value: Scalar, axis: Symbol, start: int, end: int) -> Iterator[tuple[Scalar, int, int]]:
    """Yield (expression, start, end) for each range of `axis` that the branches of `value` select."""
    boundary = axis.dim - value.test if isinstance(value, Branch) else None
    if isinstance(value, Branch) and isinstance(boundary, int) and start < boundary < end:
        yield from _iterate_segments(value.if_false, axis, start, boundary)
        yield from _iterate_segments(value.if_true, axis, boundary, end)
    else:
        yield value, start, end
