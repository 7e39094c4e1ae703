"""The `custom_op` decorator, and discovery of the operators that it marks."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from partita.errors import InvalidArgument, NoSuchFile
from partita.utils.locks import defer_fork
from partita.utils.signals import reraise_signal_exception

Target = TypeVar("Target", bound=Callable[..., Any])

_DEFINITIONS_ATTRIBUTE = "__partita_custom_ops__"


@dataclass(frozen=True)
class CustomOpDefinition:
    domain: str
    name: str
    since: int
    until: int | None
    provider: str | None
    infer: Callable[..., Any] | None
    sparse: bool
    target: Callable[..., Any]


def custom_op(
    domain: str,
    name: str,
    *,
    since: int = 1,
    until: int | None = None,
    provider: str | None = None,
    infer: Callable[..., Any] | None = None,
    sparse: bool = False,
) -> Callable[[Target], Target]:
    """Mark a function or class as an operator, for `SessionOptions.register_custom_op`.

    A function receives inputs by position and attributes by keyword. A class is constructed with the attributes, once
    for each node, and called with the inputs.

    `since` and `until` bound the opsets of the domain. `provider` names the provider on whose device it runs. `infer`
    is called like the function, with only each input's `dtype` and `shape`, and returns a (dtype, shape) pair or a list
    of them. With `sparse`, sparse inputs are not converted to dense.
    """
    if not (isinstance(domain, str) and isinstance(name, str) and name):
        raise InvalidArgument(f'got {domain=} and {name=}; expected strings, as in @custom_op("DOMAIN", "NAME")')
    if until is not None and until < since:
        raise InvalidArgument(f"custom operator {name} has {until=}; expected until >= {since=}")
    domain = "" if domain == "ai.onnx" else domain

    def mark_target(target: Target) -> Target:
        is_class = isinstance(target, type)
        if not callable(target) or (is_class and "__call__" not in dir(target)):
            raise InvalidArgument(
                f"custom operator {name} is {target!r}; expected a function, or a class with __call__"
            )
        definition = CustomOpDefinition(domain, name, since, until, provider, infer, sparse, target)
        setattr(target, _DEFINITIONS_ATTRIBUTE, (*get_definitions(target), definition))
        return target

    return mark_target


def get_definitions(target: object) -> tuple[CustomOpDefinition, ...]:
    """Return the definitions of `target` itself, excluding those that it inherits as a subclass or wrapper."""
    definitions = getattr(target, "__dict__", {}).get(_DEFINITIONS_ATTRIBUTE, ())
    return tuple(definition for definition in definitions if definition.target is target)


def load_custom_ops(file: str | PathLike[str]) -> list[Any]:
    """Run a Python file, and return the operators among its global names."""
    if not (path := Path(file)).is_file():
        raise NoSuchFile(f"custom operator library '{path}' does not exist")
    if path.suffix != ".py":
        raise InvalidArgument(f"'{path}' is not a .py file; custom operators are written in Python")
    try:
        with defer_fork():
            names = runpy.run_path(str(path), run_name=path.stem)
    except Exception as error:
        reraise_signal_exception(error)
        raise InvalidArgument(f"running '{path}' raised {type(error).__name__}: {error}") from error
    if not (operators := list(filter(get_definitions, names.values()))):
        raise InvalidArgument(f"'{path}' has no function or class marked with @partita.custom_op")
    return operators
