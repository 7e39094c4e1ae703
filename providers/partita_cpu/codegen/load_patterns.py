"""Non-contiguous reads whose lane offsets are the same for every vector: strides, repeats and shuffles.

A few masked loads and shuffles are several times faster than a gather.
"""

from collections.abc import Sequence

from partita.ir import dims
from partita.ir.dims import Quotient, Symbol
from partita.ir.dtypes import BOOL
from partita_compiler.ir.scalars import Read
from partita_cpu.codegen.builder import Pointer, Value

_MAX_LOADS = 4


def find_load_pattern(read: Read, axis: Symbol, lanes: int, is_aligned: bool) -> list[int] | None:
    """Return each lane's offset from lane 0, or None. An aligned vector starts at a multiple of `lanes`."""
    if read.children:
        return None
    offsets = [0] * lanes
    for monomial, factor in dims.get_terms(read.address).items():
        match monomial:
            case (atom,) if atom is axis:
                repeat_count = 1
            case (Quotient(numerator=numerator, denominator=int(repeat_count)),) if numerator == axis.dim:
                if not is_aligned or repeat_count.bit_count() != 1:
                    return None
            case _ if any(axis in atom.symbols for atom in monomial):
                return None
            case _:
                continue
        offsets = [offset + factor * (lane // repeat_count) for lane, offset in enumerate(offsets)]
    return offsets if len(_find_load_offsets(offsets)) <= _MAX_LOADS else None


def _find_load_offsets(offsets: Sequence[int]) -> list[int]:
    """Return the starts of the fewest vectors that cover `offsets`."""
    starts: list[int] = []
    for offset in sorted(offsets):
        if not starts or offset >= starts[-1] + len(offsets):
            starts.append(offset)
    return starts


def emit_pattern_load(pointer: Pointer, offsets: Sequence[int], mask: Value | None) -> Value:
    """Load the elements at `offsets`, accessing only those that an active lane needs."""
    builder, lanes, result = pointer.builder, len(offsets), None
    active, no_lanes = (builder.to_value(flag, BOOL).splat(lanes) for flag in (True, False))
    active = active if mask is None else mask
    for start in _find_load_offsets(offsets):
        source_lanes = {lane: offset - start for lane, offset in enumerate(offsets) if 0 <= offset - start < lanes}
        consumers = [[lane for lane, offset in source_lanes.items() if offset == source] for source in range(lanes)]
        load_mask = no_lanes
        for k in range(1 if mask is None else max(map(len, consumers))):
            load_mask |= active.shuffle(no_lanes, [group[k] if group[k:] else lanes for group in consumers])
        vector = pointer.load(start, lanes, load_mask)
        indices = [source_lanes.get(lane, lanes + lane) for lane in range(lanes)]
        result = vector.shuffle(vector if result is None else result, indices)
    assert result is not None
    return result
