"""NonMaxSuppression."""

import numpy as np

from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_rank, check_shape, to_scalar

_BOX_BLOCK_SIZE = 128  # The number of boxes that are compared pairwise in one step.
_STRICT_UPPER_TRIANGLE = ~np.tri(_BOX_BLOCK_SIZE, dtype=bool)


def _compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute the intersection over union of every pair of boxes. It is NaN for two empty boxes."""
    a, b = first[:, :, None], second[:, None]
    sides = np.minimum(a[2:4], b[2:4])
    sides -= np.maximum(a[:2], b[:2])
    intersection = np.multiply(*sides.clip(0, np.inf, out=sides))
    return intersection / (a[4] + b[4] - intersection)


def _select_boxes(extents: np.ndarray, order: np.ndarray, limit: int, threshold: float) -> list[int]:
    """Select boxes greedily in `order`. `extents` has two rows of minima, two of maxima, and one of areas."""
    selected: list[int] = []
    for start in range(0, len(order), _BOX_BLOCK_SIZE):
        block = order[start : start + _BOX_BLOCK_SIZE]
        if selected:
            ious = _compute_iou(extents.take(selected, axis=1), extents.take(block, axis=1))
            block = block[~(ious > threshold).any(axis=0)]
        boxes = extents.take(block, axis=1)
        suppresses = (_compute_iou(boxes, boxes) > threshold) & _STRICT_UPPER_TRIANGLE[: len(block), : len(block)]
        # Fixed-point iteration: each pass finalizes at least one more box, and a few passes usually suffice.
        is_selected = np.ones(len(block), bool)
        while ((is_suppressed := suppresses[is_selected].any(axis=0)) == is_selected).any():
            is_selected = ~is_suppressed
        selected += block[is_selected].tolist()
        if len(selected) >= limit:
            break
    return selected[: max(limit, 0)]


def check_scored_boxes(boxes: np.ndarray, scores: np.ndarray) -> None:
    check_rank("scores", scores, 3)
    check_shape("boxes", boxes, len(scores), scores.shape[2], 4)


def parse_suppression_limits(
    max_count: np.ndarray | None = None, iou: np.ndarray | None = None, score: np.ndarray | None = None
) -> tuple[int, float, np.ndarray | None]:
    """Return max_output_boxes_per_class, iou_threshold and score_threshold as validated scalars."""
    limit = 0 if max_count is None else int(to_scalar("max_output_boxes_per_class", max_count))
    max_iou = 0.0 if iou is None else float(to_scalar("iou_threshold", iou))
    if not 0 <= max_iou <= 1:
        raise ValueError(f"iou_threshold is {max_iou}; expected a value in [0, 1]")
    return limit, max_iou, None if score is None else to_scalar("score_threshold", score)


@register_kernel("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: np.ndarray,
    scores: np.ndarray,
    max_output_boxes_per_class: np.ndarray | None = None,
    iou_threshold: np.ndarray | None = None,
    score_threshold: np.ndarray | None = None,
    *,
    center_point_box: int,
) -> np.ndarray:
    check_scored_boxes(boxes, scores)
    limit, max_iou, min_score = parse_suppression_limits(max_output_boxes_per_class, iou_threshold, score_threshold)
    is_candidate = np.ones(scores.shape, bool) if min_score is None else scores > min_score

    first, second = boxes.mT[:, :2], boxes.mT[:, 2:]
    if center_point_box:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    extents = np.concatenate([low, high, (high - low).prod(axis=1, keepdims=True)], axis=1)

    selected = [np.empty((0, 3), np.int64)]
    for image, label in np.argwhere(is_candidate.any(axis=2)):
        candidates = np.flatnonzero(is_candidate[image, label])
        order = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        box_indices = _select_boxes(extents[image], order, limit, max_iou)
        selected.append(np.full((len(box_indices), 3), (image, label, 0), np.int64))
        selected[-1][:, 2] = box_indices
    return np.concatenate(selected)
