"""The guards and size arithmetic of one compiled specialization of a region, as plain data.

This module imports nothing else from the compiler, so an unpickled `Specialization` is evaluated without the tracer.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from partita.provider import Declined
from partita.utils.properties import cached_property
from partita.utils.signals import reraise_signal_exception

# Integer arithmetic in Python syntax over `s0`, `s1`, ..., the input sizes: the dimensions of each input in order,
# each followed by that input's elements if they are symbolic.
SizeExpression = str

_ARITHMETIC = re.compile(r"(?:s?\d++|[-+*/()<>=! ])*+")
_MAX_SIZE = 2**62


class KernelCheckError(Exception):
    """A kernel found an out-of-range index or an integer divisor of 0."""


class CallSizes(NamedTuple):
    """The values of a specialization's expressions for one call."""

    symbols: Sequence[int]
    offsets: Sequence[int]  # Byte offset of each slot in the arena.
    arena_bytes: int
    outputs: Sequence[tuple[tuple[int, ...], np.dtype]]


@dataclass(frozen=True)
class Specialization:
    """It applies to inputs whose key equals `input_key` and whose sizes satisfy `guards`."""

    input_key: tuple[tuple[Any, ...], ...]  # Per input: dtype, rank, symbolic element count and any constant bytes.
    input_size_count: int
    guards: tuple[SizeExpression, ...]
    symbols: tuple[SizeExpression, ...]  # The size arguments of kernels.
    slots: tuple[tuple[SizeExpression, ...], ...]  # Byte sizes of the buffers that share each arena slot.
    alignment: int  # The byte alignment of slot offsets.
    outputs: tuple[tuple[tuple[SizeExpression, ...], np.dtype], ...]
    element_counts: tuple[SizeExpression, ...] = ()  # Each must be at most `max_elements`.
    max_elements: int = 0

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # Omits `_evaluator`.

    def __str__(self) -> str:
        lines = [f"guard {guard}" for guard in self.guards]
        lines += [f"guard {count} <= {self.max_elements}" for count in self.element_counts]
        lines += [f"size arguments ({', '.join(self.symbols)})", "offset0 = 0"]
        for index, sizes in enumerate(self.slots):
            lines.append(f"offset{index + 1} = offset{index} + align(max({', '.join(sizes)}), {self.alignment})")
        lines += [f"output {dtype}[{', '.join(shape)}]" for shape, dtype in self.outputs]
        return "\n".join(lines)

    @cached_property
    def _evaluator(self) -> Callable[..., Any]:
        """A function from input sizes to the values of all expressions, or to None if a guard fails."""

        def validate_expression(expression: SizeExpression) -> str:
            if not _ARITHMETIC.fullmatch(expression):
                raise ValueError(f"size expression is {expression!r}; expected integer arithmetic over s0, s1, ...")
            return expression

        def format_tuples(*groups: Iterable[SizeExpression]) -> str:
            return "".join(f"({''.join(f'{validate_expression(size)}, ' for size in group)}), " for group in groups)

        parameters = ", ".join(f"s{index}" for index in range(self.input_size_count))
        slots, shapes = format_tuples(*self.slots), format_tuples(*(shape for shape, _ in self.outputs))
        values = f"{format_tuples(self.symbols, self.element_counts)}({slots}), ({shapes})"
        condition = " and ".join([*map(validate_expression, self.guards), "True"])
        return eval(f"lambda {parameters}: ({values}) if {condition} else None", {"__builtins__": {}})

    def compute_sizes(self, input_sizes: Sequence[int]) -> CallSizes | None:
        """Evaluate the specialization for one call. Return None if `input_sizes` fail a guard."""
        try:
            if (values := self._evaluator(*input_sizes)) is None:
                return None
        except ZeroDivisionError as error:
            reraise_signal_exception(error)
            return None
        symbols, element_counts, slots, shapes = values
        offsets, arena_bytes, alignment = [], 0, self.alignment
        for sizes in slots:
            offsets.append(arena_bytes)
            arena_bytes += -(-max(sizes) // alignment) * alignment
        outputs = [(shape, dtype) for shape, (_, dtype) in zip(shapes, self.outputs, strict=True)]
        output_sizes = [size for shape, dtype in outputs for size in (math.prod(shape) * dtype.itemsize, *shape)]
        if (size := max([arena_bytes, *output_sizes, *element_counts])) >= _MAX_SIZE:
            raise MemoryError(f"a size of {size} exceeds the address space")
        if (count := max(element_counts, default=0)) > self.max_elements:
            raise Declined(f"a tensor has more than {self.max_elements} elements: {count}")
        return CallSizes(list(symbols), offsets, arena_bytes, outputs)
