"""The base class of standalone operators."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from partita.ir.graph import Node
from partita.provider import OpSupport, Region
from partita.utils.signals import reraise_signal_exception


class Standalone(ABC):
    """Runs a region that consists of one node with one output."""

    support: ClassVar[OpSupport]

    @classmethod
    @abstractmethod
    def get_refusal(cls, node: Node) -> str | None: ...

    def __init__(self, region: Region, target: Any, thread_count: int) -> None:
        [self._node] = region.nodes
        self._reference, self._target, self._thread_count = region.reference, target, thread_count
        values = self._node.inputs
        self._constants: list[Any] = [value and value.constant for value in values]
        self._input_indices = [(i, region.inputs.index(v)) for i, v in enumerate(values) if v in region.inputs]

    def run_node(self, inputs: Sequence[Any]) -> list[Any]:
        operands = self._constants.copy()
        for operand_index, input_index in self._input_indices:
            operands[operand_index] = inputs[input_index]
        try:
            return [self._compute_output(operands)]
        except (ValueError, MemoryError) as error:  # The reference raises the user-facing error.
            reraise_signal_exception(error)
            return self._reference.evaluate_node(self._node, operands)

    @abstractmethod
    def _compute_output(self, operands: Sequence[Any]) -> np.ndarray:
        """Return a new array. Raise `ValueError` if `operands` are invalid."""
