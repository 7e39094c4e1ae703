"""The attributes that RNN, GRU and the LSTM operators share."""

from collections.abc import Sequence
from typing import NamedTuple

_REVERSE_FLAGS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_DEFAULT_ACTIVATIONS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}


class RnnAttributes(NamedTuple):
    hidden_size: int | None
    is_reversed: tuple[bool, ...]  # Per direction.
    is_batch_first: bool
    clip: float | None
    activations: list[tuple[str, ...]]  # Lowercase names, per direction.
    alphas: Sequence[float]
    betas: Sequence[float]


def parse_rnn_attributes(
    cell_type: str,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> RnnAttributes:
    """Validate the attributes and apply the defaults of `cell_type`, which is "RNN", "GRU" or "LSTM"."""
    if layout not in (0, 1):
        raise ValueError(f"layout is {layout}; expected 0 or 1")
    if clip is not None and clip <= 0:
        raise ValueError(f"clip is {clip}; expected a positive value")
    if direction not in _REVERSE_FLAGS:
        raise ValueError(f"direction {direction!r} is not one of {', '.join(_REVERSE_FLAGS)}")
    is_reversed, count = _REVERSE_FLAGS[direction], len(_DEFAULT_ACTIVATIONS[cell_type])
    defaults = _DEFAULT_ACTIVATIONS[cell_type] * len(is_reversed)
    names = tuple(name.lower() for name in activations) or defaults
    # RNN's schema default has two activations, regardless of direction.
    if len(names) != len(defaults) and (cell_type, len(names)) != ("RNN", 2):
        raise ValueError(f"activations has length {len(names)}; expected {len(defaults)} activations")
    per_direction = [names[start : start + count] for start in range(0, len(names), count)]
    return RnnAttributes(hidden_size, is_reversed, bool(layout), clip, per_direction, activation_alpha, activation_beta)
