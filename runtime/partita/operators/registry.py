"""Tables of per-operator functions, versioned by opset.

Kernels, shape rules, lowerings and decompositions share a calling convention: inputs by position, with None for an
omitted one, and attributes by keyword. An attribute that a later opset turned into an input therefore needs no second
function. A keyword parameter `output_count` receives the node's number of outputs. A keyword parameter `node_state`
receives a dict that persists across runs, for a random generator or a table built from attributes.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from partita.ir.graph import Node
from partita.utils.properties import cached_property
from partita.utils.signals import reraise_signal_exception

Function = TypeVar("Function", bound=Callable[..., Any])
Traits = TypeVar("Traits")


@dataclass(frozen=True)
class SupportTraits:
    """An operator's columns in the support table."""

    dtypes: tuple[str, ...] = ()  # Names of the element types, if it has no ONNX schema.
    limits: str = ""


@dataclass(frozen=True)
class OperatorEntry(Generic[Traits]):
    domain: str
    op_type: str
    since: int
    until: int | None  # The last opset, for an operator that was removed.
    function: Callable[..., Any]
    traits: Traits
    _valid_calls: set[tuple[Any, ...]] = field(default_factory=set, compare=False)

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def get_keywords(self, node: Node) -> dict[str, Any]:
        keywords, parameters = node.attributes, self._signature.parameters
        if "output_count" in parameters:
            keywords = keywords | {"output_count": len(node.outputs)}
        return keywords | {"node_state": {}} if "node_state" in parameters else keywords

    def get_signature_mismatch(self, node: Node, leading: int = 0) -> str | None:
        """Return why the node's inputs and attributes do not match the function's signature, or None if they do.

        `leading` is the number of parameters that precede the inputs.
        """
        count = leading + len(node.inputs)
        if (call := (count, *node.attributes)) in self._valid_calls:
            return None
        try:
            self._signature.bind(*range(count), **self.get_keywords(node))
        except TypeError as error:
            reraise_signal_exception(error)
            text = str(error).replace("got an unexpected keyword argument", "unknown attribute")
            return text.replace("positional arguments", "inputs").replace("argument", "operand")
        self._valid_calls.add(call)
        return None


class OperatorTable(Generic[Traits]):
    """Maps an operator and opset to the function with the highest `since` that does not exceed the opset."""

    def __init__(self, traits_type: type[Traits]) -> None:
        """Create a table. `traits_type` is a frozen dataclass, whose fields `register` takes by keyword."""
        self._traits_type = traits_type
        self._versions: dict[tuple[str, str], list[OperatorEntry[Traits]]] = {}

    def register(
        self, *op_types: str, domain: str = "", since: int = 1, until: int | None = None, **trait_values: Any
    ) -> Callable[[Function], Function]:
        traits = self._traits_type(**trait_values)

        def add(function: Function) -> Function:
            for op_type in op_types:
                versions = self._versions.setdefault((domain, op_type), [])
                if any(entry.since == since for entry in versions):
                    raise ValueError(f"{op_type} is already registered since opset {since}")
                versions.append(OperatorEntry(domain, op_type, since, until, function, traits))
                versions.sort(key=lambda entry: -entry.since)
            return function

        return add

    def find_entry(self, node: Node) -> OperatorEntry[Traits] | None:
        for entry in self._versions.get((node.domain, node.op_type), ()):
            if entry.since <= node.opset:
                return entry if entry.until is None or node.opset <= entry.until else None
        return None

    def __iter__(self) -> Iterator[list[OperatorEntry[Traits]]]:
        """Yield each operator's entries, newest first."""
        return (versions for _, versions in sorted(self._versions.items()))
