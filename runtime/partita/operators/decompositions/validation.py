"""Checks of attributes and optional inputs that several decompositions share."""

from typing import Any

from partita.ir.graph import Value


def reject_options(**options: Any) -> None:
    """Raise ValueError for the first unsupported input or attribute in `options` that is set."""
    for name, option in options.items():
        if option:
            actual = option.info if isinstance(option, Value) else repr(option)
            raise ValueError(f"{name} is not supported, but is set to {actual}")


def check_positive(**attributes: int) -> None:
    for name, number in attributes.items():
        if number < 1:
            raise ValueError(f"{name} must be positive, not {number}")


def check_paired_inputs(**inputs: Value | None) -> None:
    missing = [name for name, value in inputs.items() if value is None]
    if 0 < len(missing) < len(inputs):
        raise ValueError(f"{' and '.join(inputs)} must be given together, but {missing[0]} is missing")


def get_rank(x: Value, default: int) -> int:
    return default if x.shape is None else len(x.shape)
