"""Decide which tensors are stored, and which are inlined into their consumers' kernels.

The rules depend on primitive types and index expressions, never on ONNX operators.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from partita.ir import dims
from partita_compiler.ir import tensors
from partita_compiler.ir.scalars import Branch, IndirectIndex, Reduce, Rewriter, Scalar, strip_upcast
from partita_compiler.ir.tensors import Attention, Axes, Compute, Contraction, Load, SizeEstimator, Template, Tensor
from partita_compiler.passes.layout_assignment import get_axis_order

_MAX_KERNEL_SIZE = 64  # Emitted copies of tensor expressions in one kernel. Bounds compile time.
_MAX_HEIGHT = 72  # The height limit of a kernel's expression. Bounds the recursion depth.
_MAX_LOADS = 128  # In one kernel. Bounds its arguments.
_MAX_EPILOGUE_LENGTH = 24
_MAX_BRANCH_COPIES = 8  # Copies of one tensor's expression in a kernel: one for each branch scope.
_MIN_PARALLEL_ROWS, _MIN_PARALLEL_ELEMENTS = 8, 1 << 16
_MAX_PASSES = 3  # A normalization reads its row for the mean, the variance and the result.


@dataclass(eq=False)
class FusionGroup:
    """One kernel. It stores `root`, which ends the epilogue of `matmul` if there is one."""

    root: Tensor
    matmul: Tensor | None = None
    size: int = 0
    load_count: int = 0


class _BranchScope:
    """One side of one branch. Back ends share no subexpression between sides, so a load is emitted once per scope."""


class _Use(NamedTuple):
    group: FusionGroup
    load: Load  # In terms of the kernel's loops.
    loops: Axes  # Enclosing the use, outermost first. Empty if `needs_memory`.
    scope: _BranchScope | None = None  # The innermost one that encloses the use.
    needs_memory: bool = False
    is_index: bool = False  # Whether the value is part of another load's index.

    @property
    def is_conditional(self) -> bool:
        return self.scope is not None


def fuse_tensors(
    graph: Sequence[Tensor], outputs: Sequence[Tensor], estimate: SizeEstimator
) -> tuple[list[FusionGroup], set[Tensor], dict[Tensor, str]]:
    """Return the kernels in execution order, the inlined tensors, and a note on each decision for the printed IR."""
    output_set = set(outputs)
    notes: dict[Tensor, str] = {}
    matmuls, absorbed = _find_epilogues(graph, output_set, notes)
    uses: dict[Tensor, dict[_Use, None]] = defaultdict(dict)
    consumer_heights: dict[Tensor, int] = defaultdict(int)  # The height of the expressions that enclose its uses.
    groups, inlined = [], set()

    def record_uses(expression: Scalar, rewriter: Rewriter, outer: _Use, height: int) -> None:
        for load, axes, scope, is_index in _iterate_loads(expression):
            rewritten = rewriter(load)
            assert isinstance(rewritten, Load)
            scope, is_index = scope or outer.scope, is_index or outer.is_index
            use = _Use(outer.group, rewritten, outer.loops + axes, scope, outer.needs_memory, is_index)
            uses[load.tensor][use] = None
            outer.group.load_count += 1
            consumer_heights[load.tensor] = max(consumer_heights[load.tensor], height)

    for tensor in reversed(graph):
        source, users = tensor.source, list(uses.pop(tensor, ()))
        if isinstance(source, Compute):
            height = consumer_heights[tensor] + source.body.height
            if tensor in absorbed:
                rejection = None
            elif tensor in output_set or tensor in matmuls:
                rejection = "it is an output" if tensor in output_set else "it ends a matmul's epilogue"
            else:
                rejection = _get_inlining_rejection(tensor, source, users, height, estimate)
            notes[tensor] = f"not inlined: {rejection}" if rejection else "inlined"
            if not rejection:
                inlined.add(tensor)
                for use in users:
                    use.group.size += 1
                    use.group.load_count -= 1
                    at_use = Rewriter(dict(zip(source.axes, use.load.indices, strict=True)))
                    record_uses(source.body, at_use, use._replace(loops=_get_loops_after_hoisting(use)), height)
                continue
        elif not isinstance(source, Contraction | Attention | Template):
            continue
        group = users[0].group if tensor in absorbed else FusionGroup(tensor, matmuls.get(tensor))
        if tensor not in absorbed:
            groups.append(group)
        for expression, loops in _get_operands(tensor):
            start = _Use(group, Load(tensor, ()), loops or (), needs_memory=loops is None)
            record_uses(expression, Rewriter(), start, expression.height)
    return groups[::-1], inlined, notes


def _get_operands(tensor: Tensor) -> list[tuple[Scalar, Axes | None]]:
    """Return each expression of a stored tensor with its enclosing loops, or with None if it must read memory."""
    match tensor.source:
        case Template() as template:
            return template.get_operands()
        case Compute(axes, body):
            return [(body, tensors.drop_unit_axes([axes[axis] for axis in get_axis_order(tensor)]))]
        case Contraction(left=left, right=right):
            return [(left, None), (right, None)]
        case Attention() as a:
            batch = tensors.drop_unit_axes([axis for axis in a.axes if axis not in (a.query_axis, a.value_axis)])
            return [
                (a.query, (*batch, a.query_axis, a.head_dim_axis)),
                (a.score, (*batch, a.query_axis, a.key_axis)),
                (a.key, None),
                (a.value, None),
            ]
    return []


def _iterate_loads(expression: Scalar) -> Iterator[tuple[Load, Axes, _BranchScope | None, bool]]:
    """Yield each emitted copy of a load, with its reduction axes, its scope and its `is_index` flag."""
    stack: list[tuple[Scalar, Axes, _BranchScope | None, bool]] = [(expression, (), None, False)]
    seen = set(stack)
    while stack:
        scalar, axes, scope, is_index = stack.pop()
        if isinstance(scalar, Load):
            yield scalar, axes, scope, is_index
        inner = axes + scalar.axes if isinstance(scalar, Reduce) else axes
        operand_count = len(scalar.get_parts()[0])
        for position, child in enumerate(scalar.children):
            child_scope = _BranchScope() if isinstance(scalar, Branch) else scope
            item = child, inner, child_scope, is_index or position >= operand_count
            if item not in seen:
                seen.add(item)
                stack.append(item)


def _get_loops_after_hoisting(use: _Use) -> Axes:
    """Return the loops that enclose `use` after loop-invariant code motion."""
    loops = use.loops
    while loops and not use.is_conditional and loops[-1] not in use.load.symbols:
        loops = loops[:-1]
    return loops


def _loads_each_element_once(tensor: Tensor, use: _Use, estimate: SizeEstimator) -> bool:
    loops = _get_loops_after_hoisting(use)
    if math.prod(estimate(tensors.get_extent(axis)) for axis in loops) <= estimate(tensor.size):
        return True
    # An input of a concatenation has fewer elements than the loops have iterations, but none is loaded twice.
    covered = set()
    for index in use.load.indices:
        loop_indices = [symbol for symbol in dims.get_symbols(index) if symbol.extent is not None]
        if len(loop_indices) == 1 and dims.get_coefficient(index, loop_indices[0]) is not None:
            covered.add(loop_indices[0])
    return covered.issuperset(loops) and not any(isinstance(s, IndirectIndex) for s in covered)


def _get_inlining_rejection(
    tensor: Tensor, source: Compute, uses: list[_Use], height: int, estimate: SizeEstimator
) -> str | None:
    """Return why `tensor` must be stored, or None to inline it, which gives expressions of `height`."""
    if height > _MAX_HEIGHT:
        return f"the expression height would be {height}, above {_MAX_HEIGHT}"
    if source.is_view:
        return None
    if isinstance(source, tensors.Materialized):
        return "its lowering requires a kernel of its own"
    if any(use.needs_memory for use in uses):
        return "a consumer reads it only from memory"
    if tensors.is_weight(strip_upcast(source.body)):
        return None
    group, loads = uses[0].group, {use.load for use in uses}
    if any(use.group is not group for use in uses):
        return "it has consumers in several kernels"
    if group.size + len(uses) > _MAX_KERNEL_SIZE or group.load_count > _MAX_LOADS:
        return f"the kernel would exceed {_MAX_KERNEL_SIZE} inlined expressions or {_MAX_LOADS} loads"
    if len({use.scope for use in uses}) > _MAX_BRANCH_COPIES:
        return f"it would be emitted in more than {_MAX_BRANCH_COPIES} branches"
    if any(use.is_index and use.load.children for use in uses):  # Their heights would add up past `_MAX_HEIGHT`.
        return "indirect indices would be nested"
    nesting = max(load.division_depth for load in loads)
    if nesting and nesting + source.body.division_depth > tensors.MAX_DIVISION_DEPTH:
        return f"index divisions would be nested more than {tensors.MAX_DIVISION_DEPTH} deep"
    if source.has_reduction:
        if group.matmul or not isinstance(group.root.source, Compute):
            return "it has a reduction, and the consumer is not a loop nest"
        if len(loads) > 1 or any(use.is_conditional for use in uses):
            return "its reduction cannot be hoisted, as it is loaded at several indices or inside a branch"
        # Only the loops outside a reduction run in parallel.
        if estimate(tensor.size) < _MIN_PARALLEL_ROWS and estimate(group.root.size) >= _MIN_PARALLEL_ELEMENTS:
            return f"its reduction would leave fewer than {_MIN_PARALLEL_ROWS} parallel iterations"
    if len(loads) > _MAX_PASSES or not all(_loads_each_element_once(tensor, use, estimate) for use in uses):
        return "its elements would be recomputed"
    return None


def _find_epilogues(
    graph: Sequence[Tensor], output_set: set[Tensor], notes: dict[Tensor, str]
) -> tuple[dict[Tensor, Tensor], set[Tensor]]:
    """Extend each matmul over the elementwise tensors that only it feeds, and record in `notes` why each chain ends.

    Return the matmul for the last tensor of each chain, and the tensors before the last.
    """
    consumers = tensors.build_consumer_map(graph)
    topological_indices = {tensor: index for index, tensor in enumerate(graph)}
    matmuls: dict[Tensor, Tensor] = {}
    absorbed: set[Tensor] = set()
    # A tensor that consumes two matmuls joins the epilogue of the later one.
    for matmul in reversed(graph):
        if not isinstance(matmul.source, Contraction):
            continue
        chain, length, height, copy_count = [matmul], 1, 0, 1
        pending: list[tuple[int, Tensor]] = []
        rejection = None
        while not rejection and chain[-1] not in output_set and len(chain) < _MAX_EPILOGUE_LENGTH:
            for entry in [(topological_indices[tensor], tensor) for tensor in consumers[chain[-1]]]:
                if entry not in pending:
                    heapq.heappush(pending, entry)
            _, tensor = heapq.heappop(pending)
            if tensor in matmuls or tensor in absorbed:
                rejection = "a consumer belongs to another matmul"
            elif not _is_elementwise_consumer(tensor, chain):
                rejection = "a consumer is not elementwise"
            elif (height := height + tensors.get_expressions(tensor.source)[0].height) > _MAX_HEIGHT:
                rejection = f"the expression height would be {height}, above {_MAX_HEIGHT}"
            elif (copy_count := copy_count * (1 + _count_branch_scopes(tensor, chain))) > _MAX_BRANCH_COPIES:
                rejection = f"it would be emitted in more than {_MAX_BRANCH_COPIES} branches"
            else:
                chain.append(tensor)
                if not pending:  # The tensors before this one have no other consumer.
                    length = len(chain)
        limit = "it reaches an output" if chain[-1] in output_set else f"it reaches {_MAX_EPILOGUE_LENGTH} tensors"
        notes[matmul] = f"epilogue ends: {rejection or limit}"
        matmuls[chain[length - 1]] = matmul
        absorbed.update(chain[: length - 1])
    return matmuls, absorbed


def _count_branch_scopes(tensor: Tensor, chain: list[Tensor]) -> int:
    """Count the branch scopes in which `tensor` loads a tensor of `chain`."""
    loads = _iterate_loads(tensors.get_expressions(tensor.source)[0])
    return len({scope for load, _, scope, _ in loads if scope and load.tensor in chain})


def _is_elementwise_consumer(tensor: Tensor, chain: list[Tensor]) -> bool:
    """Return whether each element of `tensor` loads from `chain` only at its own linear index."""
    source = tensor.source
    if not isinstance(source, Compute) or source.has_reduction or tensor.size != chain[0].size:
        return False
    position = tensors.linearize_index(tensors.get_indices(source.axes), tensor.shape)
    loads = (load for load in tensors.find_loads(source) if load.tensor in chain)
    return all(tensors.linearize_index(load.indices, load.tensor.shape) == position for load in loads)
