"""The com.microsoft operator MurmurHash3."""

import numpy as np

from partita.ir import dtypes
from partita.utils.locks import defer_fork
from partita_cpu.reference.registry import register_kernel

_HASHABLE_DTYPES = ("float32", "float64", "int32", "int64", "uint32", "uint64", "string")


@register_kernel("MurmurHash3", domain="com.microsoft", dtypes=_HASHABLE_DTYPES)
def murmur_hash3(x: np.ndarray, *, seed: int = 0, positive: int = 1) -> np.ndarray:
    with defer_fork():
        import mmh3

    if dtypes.get_name(x.dtype) not in _HASHABLE_DTYPES:
        raise ValueError(f"X has dtype {dtypes.get_name(x.dtype)}; expected one of {', '.join(_HASHABLE_DTYPES)}")
    items = x.ravel() if x.dtype == dtypes.STRING else x.ravel().view(f"V{x.itemsize}")
    hashes = np.array([mmh3.hash(item, seed % 2**32) for item in items.tolist()], np.int32)
    return hashes.reshape(x.shape).view(np.uint32 if positive else np.int32)
