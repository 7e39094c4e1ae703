"""The kernel for NonMaxSuppression.

Boxes are sorted lazily, and each is compared with a vector of selected boxes at a time. The arithmetic is the
reference's, operation for operation, so the same boxes are selected.
"""

import ctypes
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from partita.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from partita_cpu.codegen import functions, jit
from partita_cpu.codegen.builder import FunctionBuilder, ModuleBuilder, Pointer, Value
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.sorting.tournament_tree import FAN_OUT, TournamentTree, emit_sort_key, get_tree_capacity
from partita_cpu.runtime.abi import ARRAY_DATA, PYTHON_ABI, TUPLE_ITEMS

_BOX_FIELD_COUNT = 5  # Two low coordinates, two high ones, and the area.
_MAX_ROWS_PER_CALL = 1 << 16  # Limits the result buffer, most of which may stay unused.
_ARRAY_TYPES: list[np.dtype] = [FLOAT32, FLOAT32, FLOAT32, INT32, INT64]
_FUNCTION_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object, *[ctypes.c_int64] * 5)


class SuppressionKernel:
    def __init__(self, target: Target, is_centred: bool, has_score_threshold: bool) -> None:
        description = f"suppression {is_centred} {has_score_threshold} {PYTHON_ABI}"
        build_module = partial(_build_module, target, is_centred, has_score_threshold)
        self._library = jit.load_library(description, target, build_module)
        self._function = _FUNCTION_TYPE(self._library.find_address("suppress"))

    def select_boxes(self, boxes: np.ndarray, scores: np.ndarray, limit: int, thresholds: np.ndarray) -> np.ndarray:
        """Run the kernel on contiguous float32 arrays. `thresholds` holds the IoU threshold, then the score's."""
        images, classes, count = scores.shape
        list_count, limit = images * classes, min(limit, count)
        if limit < 1 or not list_count:
            return np.empty((0, 3), INT64)
        step = min(_MAX_ROWS_PER_CALL // limit + 1, list_count)
        rows = np.empty((step * limit, 3), INT64)
        scratch = np.empty(get_tree_capacity(count) + _BOX_FIELD_COUNT * (limit + FAN_OUT), INT32)
        arrays, parts = (boxes, scores, thresholds, scratch, rows), []
        for first in range(0, list_count, step):
            row_count = self._function(arrays, first, min(first + step, list_count), classes, count, limit)
            parts.append(rows[:row_count].copy())
        return parts[0] if step == list_count else np.concatenate(parts)


get_suppression_kernel = cache(SuppressionKernel)


def _build_module(target: Target, is_centred: bool, has_score_threshold: bool) -> ModuleBuilder:
    """Build a function that processes score lists `first` to `last`, and returns the number of result rows."""
    builder = FunctionBuilder(ModuleBuilder(target), "suppress", 6)
    arrays, first, last, classes, count, limit = builder.parameters
    boxes, scores, thresholds, scratch, rows = (
        builder.to_pointer(builder.to_pointer(builder.to_pointer(arrays)[TUPLE_ITEMS + index])[ARRAY_DATA], dtype)
        for index, dtype in enumerate(_ARRAY_TYPES)
    )
    iou_threshold, score_threshold = thresholds[0], thresholds[1]
    tree, row_count = TournamentTree(builder, scratch, count), builder.new_variable(0)
    box_storage = scratch.cast(FLOAT32) + get_tree_capacity(count)
    selected = [box_storage + row * (limit + FAN_OUT) for row in range(_BOX_FIELD_COUNT)]

    with builder.emit_for(first, last) as list_index:

        def load_keys(start: Value, end: Value | None) -> Value:
            mask = None if end is None else builder.iota(FAN_OUT) < end - start
            values = (scores + list_index * count).load(start, FAN_OUT, mask)
            keys = emit_sort_key(values, nan_sign=-1)
            return builder.select(values > score_threshold, keys, tree.sentinel) if has_score_threshold else keys

        tree.insert_keys(load_keys)
        image, selected_count = list_index // classes, builder.new_variable(0)
        with builder.emit_loop() as break_unless:
            break_unless((selected_count.value < limit) & tree.has_more)
            index = tree.pop_max()
            box = _load_box(boxes + (image * count + index) * 4, is_centred)
            with builder.emit_if(~_is_suppressed(box, selected, selected_count.value, iou_threshold)):
                for row, value in zip(selected, box, strict=True):
                    row[selected_count.value] = value
                for column, value in enumerate((image, list_index - image * classes, index)):
                    rows[row_count.value * 3 + column] = value
                selected_count.value += 1
                row_count.value += 1
    builder.emit_return(row_count.value)
    return builder.module


def _load_box(box: Pointer, is_centred: bool) -> list[Value]:
    pairs = [(box[axis], box[axis + 2]) for axis in (0, 1)]
    if is_centred:
        low, high = [a - b / 2 for a, b in pairs], [a + b / 2 for a, b in pairs]
    else:
        low, high = ([functions.emit_function(end, pair, FLOAT32) for pair in pairs] for end in ("min", "max"))
    return [*low, *high, (high[0] - low[0]) * (high[1] - low[1])]


def _is_suppressed(box: Sequence[Value], selected: Sequence[Pointer], count: Value, iou_threshold: Value) -> Value:
    """Test `box` against `selected`. A NaN coordinate makes the area NaN, so min and max need not propagate it."""
    builder, lanes = count.builder, count.builder.target.lanes
    start, is_suppressed = builder.new_variable(0), builder.new_variable(False, BOOL)
    with builder.emit_loop() as break_unless:
        break_unless((start.value < count) & ~is_suppressed.value)
        is_valid = builder.iota(lanes, INT32) < builder.minimum(count - start.value, lanes).to(INT32)
        others = [row.load(start.value, lanes, is_valid) for row in selected]
        height, width = (
            builder.maximum(0, builder.minimum(box[a + 2], others[a + 2]) - builder.maximum(box[a], others[a]))
            for a in (0, 1)
        )
        intersection = height * width
        iou = intersection / (others[4] + box[4] - intersection)
        is_suppressed.value = (is_valid & (iou > iou_threshold)).reduce_or()
        start.value += lanes
    return is_suppressed.value
