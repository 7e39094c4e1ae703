"""Pack a weight matrix into panels of columns."""

from collections.abc import Iterator, Sequence

import numpy as np

from partita.execution.paging import release_pages
from partita.ir.dtypes import BFLOAT16, FLOAT32
from partita.utils.signals import suppress_errors
from partita_cpu.runtime.slabs import allocate_weight

_CHUNK_ELEMENTS = 1 << 18  # Packed at once, so that temporaries stay in cache and source pages can be released.
_SAMPLE_SIZE = 64  # The side of the submatrix that is tested first, to reject most dtypes early.


def pack_panels_losslessly(matrix: np.ndarray, width: int, candidates: Sequence[np.dtype]) -> np.ndarray:
    """Pack in the first of `candidates` that represents every value exactly, or else in float32."""
    for dtype in candidates:
        if _is_exact(matrix[:1, :_SAMPLE_SIZE, :_SAMPLE_SIZE], dtype):
            with suppress_errors(_InexactError):
                return pack_panels(matrix, width, dtype, must_be_exact=True)
    return pack_panels(matrix, width, FLOAT32)


class _InexactError(Exception):
    """Narrowing would change a value."""


def pack_panels(
    matrix: np.ndarray, width: int, dtype: np.dtype, k_group: int = 1, must_be_exact: bool = False
) -> np.ndarray:
    """Rearrange [batch, K, N] to [batch, panel, K / k_group, width, k_group], padded with zeros."""
    batch_size, k_size, column_count = matrix.shape
    packed = allocate_weight((batch_size, -(-column_count // width), k_size // k_group, width, k_group), dtype)
    for batch, k_slice, column_slice in _iterate_chunks(matrix, width, k_group):
        source = matrix[batch, k_slice, column_slice]
        if must_be_exact and not _is_exact(source, dtype):
            raise _InexactError
        bits = source.astype(dtype, copy=False).view(f"u{dtype.itemsize}")
        destination = packed.view(bits.dtype)[
            batch, column_slice.start // width :, k_slice.start // k_group : k_slice.stop // k_group
        ]
        panel_count, remainder = divmod(bits.shape[-1], width)
        for index in range(k_group):
            rows = bits[:, index::k_group]
            panels = rows[..., : panel_count * width].reshape(*rows.shape[:2], panel_count, width)
            destination[:, :panel_count, :, :, index] = panels.swapaxes(1, 2)
            if remainder:
                destination[:, panel_count, :, :remainder, index] = rows[..., panel_count * width :]
        if matrix.size > 16 * _CHUNK_ELEMENTS:
            release_pages(source)
    return packed


def _iterate_chunks(matrix: np.ndarray, width: int, k_group: int) -> Iterator[tuple[slice, slice, slice]]:
    """Yield chunks of whole panels and groups, split along the axis that is outermost in memory."""
    batch_size, k_size, column_count = matrix.shape
    k_step, column_step = k_size, column_count
    if abs(matrix.strides[1]) > abs(matrix.strides[2]):
        k_step = -(-_CHUNK_ELEMENTS // (column_count * k_group)) * k_group
    else:
        column_step = -(-_CHUNK_ELEMENTS // (k_size * width)) * width
    batch_step = max(_CHUNK_ELEMENTS // (k_size * column_count), 1)
    for batch in range(0, batch_size, batch_step):
        for k in range(0, k_size, k_step):
            for column in range(0, column_count, column_step):
                yield (slice(batch, batch + batch_step), slice(k, k + k_step), slice(column, column + column_step))


def _is_exact(values: np.ndarray, dtype: np.dtype) -> bool:
    bits = values.view(np.uint32)
    if dtype == BFLOAT16:
        return not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(dtype).astype(FLOAT32).view(np.uint32), bits)
