"""The allocator for prepacked weights, with and without prefaulting."""

import mmap
import threading
import weakref

import numpy as np
import pytest

from partita_cpu.runtime import slabs

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="no huge pages here")

MIB = 1 << 20
BYTE = np.dtype(np.uint8)


@pytest.fixture
def prefaulted_slabs(monkeypatch):
    """Collect a weak reference to each prefaulted slab."""
    references, prefault_slab = [], slabs._prefault_slab

    def record_slab():
        references.append(weakref.ref(slab := prefault_slab()))
        return slab

    monkeypatch.setattr(slabs, "_prefault_slab", record_slab)
    return references


def test_weights_start_as_zeros_and_never_overlap(prefaulted_slabs):
    sizes = [20 * MIB, 3 * MIB + 1, 40 * MIB, 100, 32 * MIB, 12 * MIB, 30 * MIB]
    weights = []
    with slabs.prefault_weight_memory(sizes):
        for size in sizes:
            weights.append(slabs.allocate_weight((size,), BYTE))
            assert not weights[-1].any()
            weights[-1][:] = len(weights)
    assert [(w.min(), w.max()) for w in weights] == [(n, n) for n in range(1, len(sizes) + 1)]
    assert any(slab() is weights[4].base for slab in prefaulted_slabs)


def test_unused_slabs_and_helper_thread_are_freed(prefaulted_slabs):
    threads = threading.active_count()
    with pytest.raises(KeyError), slabs.prefault_weight_memory([32 * MIB] * 4):
        slabs.allocate_weight((32 * MIB,), BYTE)
        raise KeyError
    assert prefaulted_slabs and not any(slab() is not None for slab in prefaulted_slabs)
    assert threading.active_count() == threads
