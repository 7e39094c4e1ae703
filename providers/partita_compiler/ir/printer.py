"""A text form of the tensor graph and the kernel IR. Each stage is logged to `partita.compiler` at DEBUG level.

Tensors are named t0, t1, ..., buffers b0, loop indices i0, input sizes s0 and subexpressions v0. A statement's
subexpressions follow it, one per line, so the text is linear in the size of the IR.
"""

import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from partita.ir.dims import Expr, Quotient, Symbol
from partita.ir.graph import Node
from partita.ir.trees import Forest
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.kernel_ops import KernelOp, Store, WhileOp
from partita_compiler.ir.provenance import Provenance
from partita_compiler.ir.scalars import Apply, Branch, Index, IndirectIndex, Literal, Read, Reduce
from partita_compiler.ir.templates import WhileLoop
from partita_compiler.ir.tensors import Load, Tensor, sort_topologically

logger = logging.getLogger("partita.compiler")


def log_stage(title: str, format_stage: Callable[..., str], *arguments: Any) -> None:
    """Log `format_stage(*arguments)`, which is called only if the logger is enabled."""
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s:\n%s", title, format_stage(*arguments))


def format_graph(outputs: Sequence[Tensor], provenance: Provenance, notes: Mapping[Tensor, str] | None = None) -> str:
    """Format the tensors that `outputs` depend on, each with its source node and its entry in `notes`."""
    return "\n".join(_Printer(provenance).format_tensors(outputs, notes or {}))


def format_ops(
    ops: Sequence[KernelOp], provenance: Provenance, slot_indices: Mapping[Buffer, int] | None = None
) -> str:
    """Format `ops`, preceded by their buffers. `slot_indices` gives the arena slots, if they have been assigned."""
    printer, slots = _Printer(provenance), slot_indices or {}
    lines = printer.format_kernels(ops)
    declarations = [
        f"{name} = {printer.format_fields(item)}" + (f" at offset{slots[item]}" if item in slots else "")
        for item, name in list(printer.names.items())
        if isinstance(item, Buffer)
    ]
    return "\n".join([*declarations, *lines])


class _Printer:
    def __init__(self, provenance: Provenance) -> None:
        self.names: dict[Any, str] = {}
        self._provenance = provenance
        self._counters: dict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._definitions: dict[Any, tuple[str, str]] = {}  # Name and text of the current statement's subexpressions.

    def format_tensors(self, outputs: Sequence[Tensor], notes: Mapping[Tensor, str]) -> list[str]:
        lines = []
        for tensor in sort_topologically(outputs):
            order = "" if tensor.order is None else f" order={tensor.order}"
            target = f"{self._format_item(tensor)}: {tensor.dtype}[{self._format_list(tensor.shape)}]{order} = "
            node = self._provenance.find_node(tensor.origin_id)
            lines += self._format_statement(target, tensor.source, [node] if node else [], notes.get(tensor))
            if isinstance(tensor.source, WhileLoop):
                lines += [f"  | {line}" for line in self.format_tensors(tensor.source.results, {})]
        return [*lines, f"return {self._format_list(outputs)}"]

    def format_kernels(self, ops: Sequence[KernelOp]) -> list[str]:
        lines = []
        for op, nodes in zip(ops, self._provenance.find_source_nodes([op.origin_ids for op in ops]), strict=True):
            lines += self._format_statement("", op, nodes)
            if isinstance(op, WhileOp):
                lines += [f"  | {line}" for line in self.format_kernels(op.body)]
        return lines

    def format_fields(self, item: Any) -> str:
        names = getattr(item, "_fields", None) or [field.name for field in dataclasses.fields(item)]
        omitted = ("origin_ids", "results", "body" if isinstance(item, WhileOp) else "")
        values = {name: getattr(item, name) for name in names if name not in omitted}
        fields = [f"{name}={self._format_item(value)}" for name, value in values.items() if value is not None]
        return f"{type(item).__name__}({', '.join(fields)})"

    def _format_statement(self, target: str, item: Any, nodes: list[Node], note: str | None = None) -> list[str]:
        self._definitions = {}
        # `repr` escapes line breaks and terminal control sequences in a model's names.
        comment = "; ".join(filter(None, [", ".join(f"{node.op_type} {node.path!r}" for node in nodes), note]))
        line = target + self.format_fields(item) + (f"  # {comment}" if comment else "")
        return [line, *(f"    {name} = {text}" for name, text in self._definitions.values())]

    def _get_name(self, item: Any, prefix: str) -> str:
        if item not in self.names:
            self.names[item] = f"{prefix}{next(self._counters[prefix])}"
        return self.names[item]

    def _format_list(self, items: Sequence[Any]) -> str:
        return ", ".join(map(self._format_item, items))

    def _format_atom(self, atom: Any) -> str:
        if isinstance(atom, IndirectIndex | Quotient):
            return self._format_item(atom)
        if atom.extent is not None:
            return self._get_name(atom, "i")
        return atom.name if atom.name.isidentifier() else repr(atom.name)

    def _format_item(self, item: Any) -> str:
        match item:
            case Apply() | Branch() | Reduce() | IndirectIndex() | Quotient():
                if item not in self._definitions:
                    text = self._format_operation(item)
                    self._definitions[item] = f"v{next(self._counters['v'])}", text
                return self._definitions[item][0]
            case Expr():
                terms = (
                    "*".join([str(factor)] * (factor != 1 or not atoms) + list(map(self._format_atom, atoms)))
                    for atoms, factor in reversed(item.sort_terms())
                )
                return " + ".join(terms).replace("+ -", "- ").replace("- 1*", "- ")
            case Symbol():
                return f"{self._format_atom(item)} < {self._format_item(item.extent)}"
            case Tensor() | Buffer():
                return self._get_name(item, "t" if isinstance(item, Tensor) else "b")
            case Load(tensor, indices):
                return f"{self._format_item(tensor)}[{self._format_list(indices)}]"
            case Read(buffer, address):
                return f"{self._format_item(buffer)}[{self._format_item(address)}]"
            case Store(target, value):
                return f"{self._format_item(target)} = {self._format_item(value)}"
            case Index(index):
                return self._format_item(index)
            case Literal():
                return repr(item.value)
            case np.ndarray():
                return f"{item.dtype}{list(item.shape)}"
            case Forest():
                return "Forest(...)"
            case _ if dataclasses.is_dataclass(item) or hasattr(item, "_fields"):
                return self.format_fields(item)
            case tuple() | list():
                return f"({self._format_list(item)})"
        return str(item)

    def _format_operation(self, item: Any) -> str:
        match item:
            case Apply(function, operands, dtype):
                return f"{dtype if function == 'cast' else function}({self._format_list(operands)})"
            case Branch(test, if_true, if_false):
                return "{} if {} >= 0 else {}".format(*map(self._format_item, (if_true, test, if_false)))
            case Reduce(function, axes, body):
                return f"reduce_{function}({self._format_item(body)} for {self._format_list(axes)})"
            case IndirectIndex():
                return f"checked_index({self._format_list((item.value, item.size))})"
        return f"floor_divide({self._format_list((item.numerator, item.denominator))})"
