"""Return the memory of mapped weights to the operating system."""

import mmap
from typing import Any

import numpy as np


def release_pages(array: np.ndarray) -> None:
    """Release the resident pages of a mapped weight after it has been packed. It remains readable."""
    owner: Any = array
    while (base := getattr(owner, "base", None)) is not None:
        owner = base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        base_address = np.frombuffer(owner, np.uint8).ctypes.data
        low, high = (address - base_address for address in np.lib.array_utils.byte_bounds(array))
        low -= low % mmap.PAGESIZE
        owner.madvise(mmap.MADV_DONTNEED, low, high - low)
