"""The classification losses."""

from partita.ir import dtypes
from partita.ir.value_info import ValueInfo
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import Index, IndirectIndex, Scalar, apply_function, make_cast, make_select
from partita_compiler.ir.tensors import Indices, Tensor, compute_tensor
from partita_compiler.lowering.common import map_elements
from partita_compiler.lowering.nn.activations import log_softmax
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.validation import check_shape, load_with_bounds_check


@lowering("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood_loss(
    out: ValueInfo,
    log_probabilities: Tensor,
    labels: Tensor,
    class_weights: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Tensor:
    batch, classes, *spatial_shape = log_probabilities.shape
    check_shape("labels", labels, batch, *spatial_shape)
    check_shape("weights", class_weights, classes)
    if classes == 0:
        raise ValueError(f"scores has shape {list(log_probabilities.shape)}; expected at least one class")

    def compute_loss_and_weight(i: Indices) -> tuple[Scalar, Scalar]:
        label = make_cast(labels[i], dtypes.INT64)
        is_ignored: Scalar = scalars.make_literal(False, dtypes.BOOL)
        if ignore_index is not None:
            is_ignored = apply_function("eq", label, ignore_index)
        # A negative label does not wrap around, so replace it with an out-of-range index.
        checked_label = make_select(label < 0, Index(classes), label)
        class_index = IndirectIndex(make_select(is_ignored, 0, checked_label), classes).dim
        one = scalars.make_literal(1, log_probabilities.dtype)
        weight = class_weights[[class_index]] if class_weights else one
        loss = -load_with_bounds_check(log_probabilities, [i[0], class_index, *i[1:]]) * weight
        return make_select(is_ignored, 0, loss), make_select(is_ignored, 0, weight)

    losses = compute_tensor(labels.shape, lambda i: compute_loss_and_weight(i)[0])
    losses = tensors.materialize_tensor(losses, range(labels.rank))
    weights = compute_tensor(labels.shape, lambda i: compute_loss_and_weight(i)[1])
    loss_sum, weight_sum = (tensors.reduce_tensor("add", x, range(x.rank)) for x in (losses, weights))
    return {"none": losses, "sum": loss_sum, "mean": map_elements("div", loss_sum, weight_sum)}[reduction]


@lowering("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy_loss(
    out: ValueInfo, scores: Tensor, *operands: Tensor, reduction: str, ignore_index: int | None = None
) -> list[Tensor]:
    log_probabilities = log_softmax(scores, 1)
    loss = negative_log_likelihood_loss(
        out, log_probabilities, *operands, reduction=reduction, ignore_index=ignore_index
    )
    return [loss, log_probabilities]
