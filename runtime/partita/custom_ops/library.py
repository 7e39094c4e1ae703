"""The custom operators of one session: node lookup, and inference of output types."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from partita.custom_ops.definition import CustomOpDefinition, get_definitions
from partita.custom_ops.tier import CustomOpState, CustomTier
from partita.errors import InvalidArgument, InvalidGraph
from partita.ir import dtypes
from partita.ir.dims import Expr, Undecided, make_unknown
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo
from partita.operators.registry import OperatorEntry, OperatorTable
from partita.operators.schemas import get_schema
from partita.provider import Provider
from partita.utils.signals import reraise_signal_exception


@dataclass(frozen=True)
class CustomTraits:
    definition: CustomOpDefinition


class CustomOpLibrary:
    def __init__(self, operators: Iterable[Any], default_provider: str) -> None:
        self._tables: dict[str, OperatorTable[CustomTraits]] = defaultdict(partial(OperatorTable, CustomTraits))
        self._names: set[tuple[str, str]] = set()
        self._state = CustomOpState()
        for target in dict.fromkeys(operators):
            if not (definitions := get_definitions(target)):
                raise InvalidArgument(f"{target!r} is not marked with @partita.custom_op")
            for item in definitions:
                self._register_definition(item, self._tables[item.provider or default_provider])

    def _register_definition(self, definition: CustomOpDefinition, table: OperatorTable[CustomTraits]) -> None:
        domain, name, since, until = definition.domain, definition.name, definition.since, definition.until
        self._names.add((domain, name))
        try:
            table.register(name, domain=domain, since=since, until=until, definition=definition)(definition.target)
        except ValueError as error:
            reraise_signal_exception(error)
            raise InvalidArgument(f"the custom operator {error}") from None

    def _find_definitions(self, node: Node) -> list[CustomOpDefinition]:
        entries = (table.find_entry(node) for table in self._tables.values())
        return [entry.traits.definition for entry in entries if entry]

    def defines_node(self, node: Node) -> bool:
        """Return whether `node` is a custom operator. Built-in operators are overridden only outside expansions."""
        if node.origin or (node.domain, node.op_type) not in self._names:
            return False
        return bool(self._find_definitions(node)) or not get_schema(node.domain, node.op_type, node.opset)

    def accepts_sparse_inputs(self, node: Node) -> bool:
        return all(item.sparse for item in self._find_definitions(node))

    def insert_tiers(self, providers: Sequence[Provider], on_new_dtype: Callable[[], None]) -> list[Provider]:
        """Return `providers`, each preceded by a tier for the custom operators that are registered for it."""
        tiers: list[Provider] = []
        for provider in providers:
            if provider.runs_custom_ops:
                continue
            if provider.name in self._tables and all(t.name != provider.name for t in tiers):
                tiers.append(CustomTier(provider, self._tables[provider.name], self._state, on_new_dtype))
            tiers.append(provider)
        return tiers

    def infer_outputs(self, node: Node) -> list[ValueInfo]:
        """Infer outputs from the operator's `infer` rule, else the model's declarations, else an earlier run."""
        inferred, infos = self._apply_rule(node), []
        for index, output in enumerate(node.outputs):
            declared = output.info
            rule = inferred[index] if index < len(inferred) else ValueInfo()
            sources = rule.dtype, declared.dtype, self._state.observed_dtypes.get((node.path, index))
            dtype = next((source for source in sources if source is not None), None)
            infos.append(ValueInfo(dtype, rule.shape, None, declared.is_tensor, declared.is_sparse))
        return infos

    def _apply_rule(self, node: Node) -> list[ValueInfo]:
        rule = next((item.infer for item in self._find_definitions(node) if item.infer), None)
        if rule is None:
            return []
        keywords = OperatorEntry(node.domain, node.op_type, 1, None, rule, None).get_keywords(node)
        try:
            result = rule(*(value and value.info for value in node.inputs), **keywords)
            return [_make_value_info(*pair) for pair in (result if isinstance(result, list) else [result])]
        except Undecided:
            return []
        except Exception as error:
            reraise_signal_exception(error)
            if any(value and (value.dtype is None or value.shape is None) for value in node.inputs):
                return []  # The unknown dtype or shape may have caused the error.
            cause = f"{type(error).__name__}: {error}"
            raise InvalidGraph(f"{node.describe()}: its `infer` rule failed: {cause}") from error


def _make_value_info(dtype: Any, shape: Sequence[Any] | None) -> ValueInfo:
    if dtype is not None:
        dtype = dtypes.STRING if np.dtype(dtype).kind in "SUT" else np.dtype(dtype)
    if shape is None:
        return ValueInfo(dtype)
    dims = (make_unknown() if n is None else n if isinstance(n, Expr) else int(n) for n in shape)
    return ValueInfo(dtype, tuple(dims))
