"""The form of attention that kernels implement: a single batch axis, followed by the query and value axes."""

from dataclasses import replace

from partita_compiler.ir.kernel_ops import rewrite_expressions
from partita_compiler.ir.scalars import Read, Rewriter
from partita_compiler.ir.tensors import Attention, Axes, drop_unit_axes
from partita_compiler.passes.loop_transforms import collapse_axes


def get_batch_axes(attention: Attention) -> Axes:
    return drop_unit_axes([axis for axis in attention.axes if axis not in (attention.query_axis, attention.value_axis)])


def collapse_batch_axes(attention: Attention, target: Read) -> tuple[Attention, Read]:
    batch_axis, indices = collapse_axes(get_batch_axes(attention))
    attention = replace(attention, axes=(batch_axis, attention.query_axis, attention.value_axis))
    return rewrite_expressions((attention, target), Rewriter(indices))
