"""Every operator as a function: `partita.ops.TopK(x, np.array([2]), largest=0)`.

Inputs are positional, and the keywords are those of `partita.create_op`.
"""

from collections.abc import Callable, Hashable
from typing import Any

from partita.eager import resolution as _catalogue
from partita.eager.bound_op import BoundOp, create_op
from partita.options import SessionOptions

_MAX_BOUND_OPS = 128  # Per operator.


def __getattr__(name: str) -> Callable[..., Any]:
    # An unknown name raises only when called, because `options` may supply custom operators.
    if not name[:1].isupper():
        suggestion = _catalogue.suggest_name(name, __dir__()) if name[:1].isalpha() else ""
        raise AttributeError(f"there is no operator {name!r}{suggestion}")
    bound_ops: dict[Hashable, BoundOp] = {}

    def call_operator(*inputs: Any, **keywords: Any) -> Any:
        if "seed" in keywords:  # A cached operator would continue its random stream instead of restarting it.
            return create_op(name, **keywords)(*inputs)
        key = _make_cache_key(keywords) if keywords else None
        if (bound_op := bound_ops.get(key)) is None:
            if len(bound_ops) >= _MAX_BOUND_OPS:
                bound_ops.clear()
            bound_op = bound_ops[key] = create_op(name, **keywords)
        return bound_op(*inputs)

    call_operator.__name__ = call_operator.__qualname__ = name
    return globals().setdefault(name, call_operator)


def __dir__() -> list[str]:
    return sorted(_catalogue.list_builtin_names())


def _make_cache_key(value: Any) -> Any:
    """Return a key that is equal only for equivalent attributes: 1 differs from 1.0, and 0.0 from -0.0."""
    if type(value) in (int, str):
        return value
    if isinstance(value, dict):
        return tuple([(key, _make_cache_key(item)) for key, item in value.items()])
    if isinstance(value, list | tuple):
        return list, *map(_make_cache_key, value)
    if isinstance(value, SessionOptions):
        return repr(value), _make_cache_key(value.providers), value.custom_ops
    if isinstance(value, type):
        return value
    if hasattr(value, "SerializeToString"):
        return type(value), value.SerializeToString()
    if hasattr(value, "tobytes") and hasattr(value, "dtype"):
        data = tuple(value.flat) if value.dtype.hasobject else value.tobytes()
        return type(value), value.dtype, value.shape, data
    # Sparse tensors have no cheap key, so they always miss the cache.
    return object() if hasattr(value, "ndim") else (type(value), repr(value))
