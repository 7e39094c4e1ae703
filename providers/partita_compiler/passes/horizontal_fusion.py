"""Merge sibling matmuls that share their left operand."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from partita.ir.dtypes import FLOAT32
from partita_compiler.ir import tensors
from partita_compiler.ir.scalars import Apply, Rewriter
from partita_compiler.ir.tensors import Compute, Contraction, Load, Tensor, Weight, get_indices


class _Projection(NamedTuple):
    result: Tensor  # After the bias, if there is one.
    contraction: Contraction
    matrix: np.ndarray  # Reduction axis by columns.
    source: np.ndarray  # The weight that the matrix is a view of.
    bias: np.ndarray | None


def merge_projections(outputs: Sequence[Tensor], merged_weights: dict[Any, Any]) -> None:
    """Merge three or more matmuls of the same left operand by different weights into one.

    Pairs are not merged: they are usually a gate and its value, each with its own epilogue. `merged_weights` caches the
    concatenated arrays across specializations.
    """
    graph = tensors.sort_topologically(outputs)
    consumers = tensors.build_consumer_map(graph)
    siblings: dict[Any, list[_Projection]] = defaultdict(list)
    canonical_axes: dict[Any, tensors.Axes] = {}
    for tensor in graph:
        if projection := _match_projection(tensor, consumers[tensor], tensor in outputs):
            axes = *projection.contraction.axes[:-1], *projection.contraction.reduction_axes
            common = canonical_axes.setdefault(tensors.get_extents(axes), axes)
            left = Rewriter(dict(zip(axes, get_indices(common), strict=True)))(projection.contraction.left)
            siblings[left, common, projection.bias is None].append(projection)
    for group in siblings.values():
        if len(group) >= 3:
            _merge_group(group, merged_weights)


def _match_projection(tensor: Tensor, users: list[Tensor], is_output: bool) -> _Projection | None:
    contraction = tensor.source
    if not isinstance(contraction, Contraction) or contraction.convolution or len(contraction.reduction_axes) != 1:
        return None
    reduction_axis, column = contraction.reduction_axes[0], contraction.axes[-1]
    match contraction.right:
        case Load(Tensor(source=Weight(array)), indices) if column not in contraction.left.symbols:
            matrix_shape = (reduction_axis.extent, column.extent)
            if indices == (reduction_axis.dim, column.dim) and array.shape == matrix_shape:
                matrix = array
            elif indices == (column.dim, reduction_axis.dim) and array.T.shape == matrix_shape:
                matrix = array.T
            else:
                return None
        case _:
            return None
    if len(users) == 1 and not is_output and isinstance(consumer := users[0].source, Compute):
        result_indices = get_indices(consumer.axes)
        if isinstance(consumer.body, Apply) and consumer.body.function == "add" and users[0].shape == tensor.shape:
            match [part for part in consumer.body.operands if part is not Load(tensor, result_indices)]:
                case [Load(Tensor(source=Weight(bias)), bias_indices)] if (
                    bias_indices == result_indices[-1:] and bias.shape == matrix_shape[1:]
                ):
                    return _Projection(users[0], contraction, matrix, array, bias)
    return _Projection(tensor, contraction, matrix, array, None)


def _merge_group(group: list[_Projection], merged_weights: dict[Any, Any]) -> None:
    key = tuple((id(item.source), item.matrix.strides, id(item.bias)) for item in group)
    if key not in merged_weights:
        biases = [item.bias for item in group if item.bias is not None]
        matrix = np.concatenate([item.matrix for item in group], axis=1)
        keepalive_references = [(item.source, item.bias) for item in group]  # Prevents reuse of their ids.
        merged_weights[key] = matrix, np.concatenate(biases) if biases else None, keepalive_references
    matrix, bias, _ = merged_weights[key]

    first = group[0].contraction
    shape = (*group[0].result.shape[:-1], matrix.shape[1])
    axes = (*first.axes[:-1], *tensors.make_axes(shape[-1:]))
    weights = tensors.make_weight(matrix)
    right = weights[[first.reduction_axes[0].dim, axes[-1].dim]]
    merged = Tensor(FLOAT32, shape, replace(first, axes=axes, right=right))
    added = [weights, merged]
    if bias is not None:
        added.append(tensors.make_weight(bias))
        added.append(tensors.compute_elementwise(shape, lambda a, b: a + b, merged, added[-1]))
    for tensor in added:
        tensor.origin_id = min(item.result.origin_id for item in group)
    start = 0
    for item in group:
        result_axes = tensors.make_axes(item.result.shape)
        *rows, column = get_indices(result_axes)
        item.result.source = Compute(result_axes, added[-1][[*rows, column + start]])
        start += item.matrix.shape[1]
