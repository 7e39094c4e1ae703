"""Run nodes whose expansion depends on dtypes, ranks or sizes that are known only at run time."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from partita.errors import InvalidGraph
from partita.execution.executor import Call, SequentialExecutor
from partita.ir.dims import make_unknown
from partita.ir.graph import Node, Value
from partita.ir.value_info import ValueInfo
from partita.provider import Executable, OpSupport, Provider, Region

# Plans a single node for the specified inputs. Returns None if they are still insufficient to expand it.
PlanNode = Callable[[Node, Mapping[Value, ValueInfo]], Executable | None]
# For each input, its dtype and shape, with None for a dynamic dimension; None for a non-tensor.
Signature = tuple[tuple[np.dtype, tuple[int | None, ...]] | None, ...]

_MAX_PLANS = 64  # Per node.


class DeferredExpander(Provider):
    """A placeholder provider that expands and plans each deferred node when it runs."""

    name = "deferred expansion"

    def __init__(self, deferred: Collection[Node], plan_node: PlanNode) -> None:
        super().__init__()
        self._deferred, self._plan_node = deferred, plan_node

    def supported_ops(self) -> Iterable[OpSupport]:
        return ()

    def refusal(self, node: Node) -> str | None:
        return None if node in self._deferred else "it is not a deferred node"

    def compile(self, region: Region) -> Executable:
        calls = []
        for node in region.nodes:
            reads = [value for value in dict.fromkeys(node.reads) if value.constant is None]
            calls.append(Call(self._bind_node(node, reads), reads, get_named_outputs(node)))
        return SequentialExecutor(region.inputs, calls, region.outputs, {}).run

    def _bind_node(self, node: Node, reads: list[Value]) -> Executable:
        @lru_cache(_MAX_PLANS)
        def get_plan(signature: Signature) -> Executable | None:
            infos = {value: ValueInfo(value.dtype, is_tensor=False) for value in reads}
            for value, tensor in zip(reads, signature, strict=True):
                if tensor:
                    dtype, sizes = tensor
                    infos[value] = ValueInfo(dtype, tuple(make_unknown() if n is None else n for n in sizes))
            return self._plan_node(node, infos)

        def run(inputs: Sequence[Any]) -> Sequence[Any]:
            # A plan that depends only on ranks is valid for every size, so it is tried first.
            plan = get_plan(_compute_signature(inputs, False)) or get_plan(_compute_signature(inputs, True))
            if plan is None:
                raise InvalidGraph(f"{node.describe()} cannot be expanded unless an input is a constant")
            return plan(inputs)

        return run


def get_named_outputs(node: Node) -> list[Value]:
    """Return the outputs that the model does not omit."""
    return [value for value in node.outputs if value.name]


def _compute_signature(inputs: Sequence[Any], with_sizes: bool) -> Signature:
    return tuple(
        (x.dtype, x.shape if with_sizes else (None,) * x.ndim) if isinstance(x, np.ndarray) else None for x in inputs
    )
