"""The form in which a kernel receives a graph attribute."""

from collections.abc import Sequence
from typing import Any

from partita.ir.graph import Graph
from partita.provider import Executable


class Subgraph:
    """A compiled body, bound to the outer-scope values that it captures in this call."""

    __slots__ = ("_captured", "_executable", "graph")

    def __init__(self, graph: Graph, executable: Executable, captured: Sequence[Any]) -> None:
        self.graph, self._executable, self._captured = graph, executable, captured

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self._executable([*inputs, *self._captured])

    def check_arity(self, input_count: int, min_output_count: int) -> None:
        actual_inputs, actual_outputs = len(self.graph.inputs), len(self.graph.outputs)
        if actual_inputs != input_count or actual_outputs < min_output_count:
            raise ValueError(
                f"the subgraph has {actual_inputs} inputs and {actual_outputs} outputs; "
                f"expected {input_count} inputs and at least {min_output_count} outputs"
            )
