"""Classification losses."""

import numpy as np

from partita_cpu.reference.nn.activations import log_softmax
from partita_cpu.reference.precision import cast_array, compute_in_float32, widen_array
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_range, check_shape, get_option


@register_kernel("NegativeLogLikelihoodLoss", since=12)
@compute_in_float32
def negative_log_likelihood_loss(
    log_probabilities: np.ndarray,
    labels: np.ndarray,
    class_weights: np.ndarray | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> np.ndarray:
    if log_probabilities.ndim < 2:
        raise ValueError(f"the input has shape {list(log_probabilities.shape)}; expected batch and class axes")
    batch, class_count, *spatial_shape = log_probabilities.shape
    check_shape("target", labels, batch, *spatial_shape)
    is_included = np.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index
    labels = np.where(is_included, labels, 0)
    check_range("target", labels, 0, class_count - 1, IndexError)
    weights = is_included.astype(log_probabilities.dtype)
    if class_weights is not None:
        check_shape("weight", class_weights, class_count)
        weights *= class_weights[labels]
    selected = np.take_along_axis(log_probabilities, labels[:, None], axis=1)[:, 0]
    losses = np.where(is_included, -selected * weights, 0)
    loss_sum = losses.sum()
    return get_option("reduction", reduction, {"none": losses, "sum": loss_sum, "mean": loss_sum / weights.sum()})


@register_kernel("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy_loss(
    scores: np.ndarray,
    labels: np.ndarray,
    class_weights: np.ndarray | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    log_probabilities = log_softmax(widen_array(scores), axis=1)
    loss = negative_log_likelihood_loss(
        log_probabilities, labels, class_weights, reduction=reduction, ignore_index=ignore_index
    )
    return cast_array(loss, scores.dtype), cast_array(log_probabilities, scores.dtype)
