"""The kernel IR, which back ends compile: operations that read and write flat buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from partita.ir import dims
from partita.ir.dims import Dim, Symbol
from partita.ir.trees import Forest
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.buffers import Buffer, OutputBuffer
from partita_compiler.ir.provenance import Provenance
from partita_compiler.ir.scalars import Read, Rewriter, Scalar
from partita_compiler.ir.tensors import Attention, Axes, Convolution, NBitsWeight, SizeEstimator, Template


class OriginIds(list[int]):
    """The `origin_id` of each tensor that an op computes. Profiles use them; they do not affect generated code."""


@dataclass(frozen=True)
class Store:
    target: Read
    value: Scalar


@dataclass(frozen=True)
class LoopNest:
    """Loops over `axes`, outermost first, whose iterations are independent."""

    axes: Axes
    stores: tuple[Store, ...]
    origin_ids: OriginIds = dataclasses.field(default_factory=OriginIds, compare=False)


@dataclass(frozen=True)
class MatmulOp:
    """A batch of matrix multiplications. `store` is the epilogue, in which `Accumulator` is the sum."""

    batch: Axes
    rows: Axes
    columns: Axes
    reduction_axes: Axes
    left: Scalar
    right: Scalar
    store: Store
    convolution: Convolution | None = None
    nbits_weight: NBitsWeight | None = None
    origin_ids: OriginIds = dataclasses.field(default_factory=OriginIds, compare=False)


@dataclass(frozen=True)
class TemplateOp:
    template: Template
    target: Read
    origin_ids: OriginIds = dataclasses.field(default_factory=OriginIds, compare=False)


@dataclass(frozen=True)
class AttentionOp:
    attention: Attention
    target: Read
    origin_ids: OriginIds = dataclasses.field(default_factory=OriginIds, compare=False)


@dataclass(frozen=True)
class WhileOp:
    condition: Scalar
    body: tuple[KernelOp, ...]
    loop_state: tuple[Read, ...]  # The buffers that stay live between iterations.
    origin_ids: OriginIds = dataclasses.field(default_factory=OriginIds, compare=False)


KernelOp = LoopNest | MatmulOp | AttentionOp | TemplateOp | WhileOp


@dataclass(frozen=True)
class Program:
    ops: list[KernelOp]
    input_count: int
    outputs: list[OutputBuffer]
    estimate_size: SizeEstimator
    provenance: Provenance = dataclasses.field(default_factory=Provenance)


def materialize_expression(value: Scalar, axes: Axes) -> tuple[LoopNest, Read]:
    """Return a loop nest that stores `value` over `axes` in row-major order, and the read that replaces `value`."""
    buffer = Buffer(value.dtype, dims.multiply_dims(tensors.get_extents(axes)))
    target = Read(buffer, tensors.linearize_index(tensors.get_indices(axes), tensors.get_extents(axes)))
    return LoopNest(axes, (Store(target, value),)), target


def is_strided(value: Scalar, axes: Sequence[Symbol]) -> bool:
    """Return whether `value` is a read with a constant stride along each of `axes`."""
    if not isinstance(value, Read) or value.children:
        return False
    strides = [dims.get_coefficient(value.address, axis) for axis in axes]
    return all(stride is not None and dims.get_symbols(stride).isdisjoint(axes) for stride in strides)


def rewrite_expressions(item: Any, rewriter: Rewriter) -> Any:
    """Return a copy of an op, or of a field of one, with `rewriter` applied to all its expressions."""
    if isinstance(item, Scalar):
        return rewriter(item)
    if type(item) is tuple:
        return tuple([rewrite_expressions(part, rewriter) for part in item])
    if _may_contain_expressions(item.__class__):
        return type(item)(*[rewrite_expressions(part, rewriter) for part in get_field_values(item)])
    return item


def iterate_expressions(item: Any) -> Iterator[Scalar]:
    if isinstance(item, Scalar):
        yield item
    elif type(item) is tuple or _may_contain_expressions(item.__class__):
        for part in item if type(item) is tuple else get_field_values(item):
            yield from iterate_expressions(part)


def collect_indices(item: Any) -> list[Dim]:
    return [
        index for part in scalars.iterate_subexpressions(*iterate_expressions(item)) for index in part.get_parts()[1]
    ]


@cache
def _may_contain_expressions(item_type: type) -> bool:
    return dataclasses.is_dataclass(item_type) and not issubclass(item_type, Buffer | Forest)


def get_field_values(item: Any) -> list[Any]:
    return [getattr(item, name) for name in _get_field_names(item.__class__)]


@cache
def _get_field_names(item_type: type) -> list[str]:
    return [field.name for field in dataclasses.fields(item_type)]
