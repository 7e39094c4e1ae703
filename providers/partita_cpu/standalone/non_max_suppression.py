"""NonMaxSuppression in the compiled tier. Its output shape is data-dependent."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.ir.dtypes import FLOAT32
from partita.ir.graph import Node
from partita.provider import OpSupport, Region
from partita.utils.locks import defer_fork
from partita_cpu.reference.vision.detection import check_scored_boxes, parse_suppression_limits
from partita_cpu.standalone.base import Standalone


class NonMaxSuppression(Standalone):
    support = OpSupport("", "NonMaxSuppression", (10, None), ("float32",))

    @classmethod
    def get_refusal(cls, node: Node) -> str | None:
        if not 2 <= len(node.inputs) <= 5 or None in node.inputs[:2] or len(node.outputs) != 1:
            return f"it has {len(node.reads)} inputs and {len(node.outputs)} outputs; expected 2 to 5 and 1"
        if node.attributes.keys() != {"center_point_box"}:
            return f"its attributes are {sorted(node.attributes)}; expected only 'center_point_box'"
        float_inputs = filter(None, node.inputs[:2] + node.inputs[3:])
        if any(value.dtype != FLOAT32 or not value.info.is_tensor for value in float_inputs):
            return "only float32 tensors are compiled"
        return None

    def __init__(self, region: Region, target: Any, thread_count: int) -> None:
        with defer_fork():
            from partita_cpu.kernels.sorting.non_max_suppression import get_suppression_kernel

        super().__init__(region, target, thread_count)
        node = self._node
        is_centred, has_score_threshold = bool(node.attributes["center_point_box"]), len(node.inputs) == 5
        self._select_boxes = get_suppression_kernel(target, is_centred, has_score_threshold).select_boxes
        self._are_limits_constant = set(region.inputs).isdisjoint(node.inputs[2:])
        self._limits: tuple[int, np.ndarray] | None = None

    def _compute_output(self, operands: Sequence[Any]) -> np.ndarray:
        boxes = np.ascontiguousarray(operands[0], FLOAT32)
        scores = np.ascontiguousarray(operands[1], FLOAT32)
        check_scored_boxes(boxes, scores)
        if (limits := self._limits) is None:
            max_boxes, iou_threshold, score_threshold = parse_suppression_limits(*operands[2:])
            limits = max_boxes, np.array([iou_threshold, 0 if score_threshold is None else score_threshold], FLOAT32)
            self._limits = limits if self._are_limits_constant else None
        return self._select_boxes(boxes, scores, *limits)
