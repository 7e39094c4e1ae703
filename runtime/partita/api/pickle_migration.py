"""Resolve the module paths that pickles of format version 1 refer to.

A session's pickle includes its attributes and, under cloudpickle, its custom operators with the names that they use.
`pickle` finds a name only by importing its module, so each such path needs an entry in `sys.modules`.
"""

import sys
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from partita.utils.locks import defer_fork

_VERSION_1_MODULES = (
    "partita.binding",
    "partita.custom.definition",
    "partita.direct.bound",
    "partita.dropin",
    "partita.graph",
    "partita.logs",
    "partita.planning.draft",
    "partita.registry",
    "partita.run_options",
    "partita.stopping",
    "partita.values",
)


def _resolve_name(module_name: str, name: str) -> Any:
    package = sys.modules["partita"]
    if name in package.__all__ and not name.startswith("_"):
        return getattr(package, name)
    if (module_name, name) == ("partita.custom.definition", "Definition"):
        with defer_fork():
            from partita.custom_ops.definition import CustomOpDefinition
        return CustomOpDefinition
    if (module_name, name) == ("partita.stopping", "Switch"):
        return SimpleNamespace  # `RunOptions.__setstate__` replaces it.
    raise AttributeError(f"module {module_name!r} exists only to load stored pickles, and has no attribute {name!r}")


def register_stored_modules() -> None:
    for module_name in _VERSION_1_MODULES:
        module = sys.modules[module_name] = ModuleType(module_name)
        vars(module)["__getattr__"] = partial(_resolve_name, module_name)
