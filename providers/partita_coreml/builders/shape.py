"""Data movement operators."""

from typing import Any

import numpy as np

from partita.ir.value_info import get_elements, get_scalar
from partita.operators.geometry import shape_ops
from partita_coreml.builders.interface import builder, require_attribute_in
from partita_coreml.mil import Mil, Var
from partita_coreml.tensor_types import ALL_DTYPES


@builder("Reshape", since=5, dtypes=ALL_DTYPES)
@builder("Flatten", "Squeeze", "Unsqueeze", dtypes=ALL_DTYPES)
def reshape(mil: Mil, x: Var, *_: Any, **__: Any) -> Var:
    return x  # Every result is reshaped to its output's shape.


@builder("Transpose", dtypes=ALL_DTYPES)
def transpose(mil: Mil, x: Var, *, perm: Any = None) -> Var:
    return mil.transpose(x, shape_ops.get_permutation(x.rank, perm or None))


@builder("Expand", since=8, dtypes=ALL_DTYPES)
def expand(mil: Mil, x: Var, shape: np.ndarray) -> Var:
    return mil.broadcast(x, get_elements(shape))


@builder("Tile", since=6, dtypes=ALL_DTYPES)
def tile(mil: Mil, x: Var, repeats: np.ndarray) -> Var:
    return mil.tile(x, reps=get_elements(repeats) or [1])


@builder("Concat", since=4, dtypes=ALL_DTYPES, skips_empty=True)
def concat(mil: Mil, *parts: Var, axis: int) -> Var:
    first, *rest = (part for part in parts if part is not None)
    axis = shape_ops.normalize_axis(axis, first.rank)
    return mil.concat(values=[first, *rest], axis=axis) if rest else first


@builder("Split", since=2, dtypes=ALL_DTYPES, outputs=None)
def split(mil: Mil, x: Var, split: Any = None, *, axis: int, output_count: int, num_outputs: int = 0) -> list[Var]:
    """Emit one slice per part, because some parts may be empty."""
    axis = shape_ops.normalize_axis(axis, x.rank)
    starts, sizes, parts = [0] * x.rank, list(x.shape), []
    for size in map(int, shape_ops.get_split_sizes(x.shape[axis], split, output_count)):
        sizes[axis] = size
        parts.append(mil.slice_by_sizes(x, starts, sizes) if size else None)
        starts[axis] += size
    return parts


@builder("Slice", dtypes=ALL_DTYPES)
def slice_(mil: Mil, x: Var, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Var:
    """Slice with positive strides and then reverse, which avoids MIL's masks and negative ends."""
    begin, end, stride, reversed_axes = [], [], [], []
    for axis, span in enumerate(shape_ops.get_slice_spans(x.shape, starts, ends, axes, steps)):
        step = span.step if span.length > 1 else 1
        first, last = sorted([int(span.start), int(span.start + (span.length - 1) * step)])
        begin.append(first)
        end.append(last + 1)
        stride.append(abs(step))
        reversed_axes += [axis] if step < 0 else []
    x = mil.slice_by_index(x, begin=begin, end=end, stride=stride)
    return mil.reverse(x, axes=reversed_axes) if reversed_axes else x


@builder(
    "Pad",
    since=2,
    parameters=(2,),
    check=require_attribute_in("mode", "constant", "reflect", "edge", "wrap"),
    limits="value not computed",
)
def pad(
    mil: Mil, x: Var, pads: Any, constant_value: Any = None, axes: Any = None, *, mode: Any, value: float = 0.0
) -> Var:
    if not get_elements(pads):  # A scalar has no pads.
        return x
    widths = shape_ops.get_pad_widths(x.rank, pads, axes)
    if mode == "constant":
        return mil.pad(x, widths, (get_elements(constant_value) or [value])[0])
    # MIL's other padding modes support only the last two axes.
    x = mil.pad(x, [(min(begin, 0), min(end, 0)) for begin, end in widths])
    for axis, pair in enumerate(widths):
        if any(added := [max(int(width), 0) for width in pair]):
            x = mil.gather(x, indices=np.pad(np.arange(x.shape[axis]), added, mode), axis=axis)
    return x


@builder("DepthToSpace", dtypes=ALL_DTYPES, check=require_attribute_in("mode", "DCR", "CRD"))
def depth_to_space(mil: Mil, x: Var, *, blocksize: int, mode: str = "DCR") -> Var:
    batch, channels, height, width = x.shape
    if mode == "DCR":
        x = mil.transpose(mil.reshape(x, (batch, blocksize**2, -1, height * width)), [0, 2, 1, 3])
    blocks = mil.reshape(x, (batch * channels // blocksize**2, blocksize, blocksize, height, width))
    return mil.transpose(blocks, [0, 3, 1, 4, 2])


@builder("SpaceToDepth", dtypes=ALL_DTYPES, check=require_attribute_in("mode", "DCR", "CRD"))
def space_to_depth(mil: Mil, x: Var, *, blocksize: int, mode: str = "DCR") -> Var:
    batch, channels, height, width = x.shape
    shape = batch * channels, height // blocksize, blocksize, width // blocksize, blocksize
    x = mil.transpose(mil.reshape(x, shape), [0, 2, 4, 1, 3])
    if mode == "DCR":
        x = mil.transpose(mil.reshape(x, (batch, channels, blocksize**2, -1)), [0, 2, 1, 3])
    return x


@builder("Trilu", since=14, dtypes=ALL_DTYPES, parameters=(1,), limits="k not computed")
def trilu(mil: Mil, x: Var, k: np.ndarray | None = None, *, upper: int) -> Var:
    rows, columns = x.shape[-2:]
    diagonals = np.arange(columns) - np.arange(rows)[:, None]
    offset = 0 if k is None else int(get_scalar(k))
    mask = diagonals >= offset if upper else diagonals <= offset
    return mil.select(mask, mil.cast_to_numeric(x), 0)
