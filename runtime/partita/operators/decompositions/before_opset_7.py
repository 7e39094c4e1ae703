"""Operator versions before opset 7, which the earliest published models use, in terms of current ones."""

from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Value
from partita.operators.decompositions.builder import Builder, decomposition

_INT64 = dtypes.to_onnx(dtypes.INT64)

# `consumed_inputs` was a memory reuse hint that does not affect results.
_CONSUMED_INPUTS_OPS = """Abs Ceil Elu Exp Floor HardSigmoid InstanceNormalization LeakyRelu Log Max Mean Min
    Neg Reciprocal Relu Selu Sigmoid Sqrt Sum Tanh Clip"""
_AXIS_BROADCAST_OPS = "Add And Div Equal Greater Less Mul Or Pow Sub Xor"


def _align_operand(g: Builder, operand: Value, target: Value, axis: int) -> Value:
    """Append axes to `operand`, so that its first axis aligns with `axis` of `target`."""
    rank, operand_rank = target.info.rank, operand.info.rank
    missing = rank - operand_rank - (axis + rank if axis < 0 else axis)
    if missing < 0:
        raise ValueError(f"cannot align an operand of rank {operand_rank} with axis {axis} of a tensor of rank {rank}")
    return g.Unsqueeze(operand, list(range(operand_rank, operand_rank + missing))) if missing else operand


def _register_consumed_inputs(op_type: str) -> None:
    @decomposition(op_type, until=5)
    def drop_consumed_inputs(g: Builder, *inputs: Value, consumed_inputs: Any = (), **rest: Any) -> Value:
        return getattr(g, op_type)(*inputs, opset=8, **rest)


def _register_axis_broadcast(op_type: str) -> None:
    @decomposition(op_type, until=6)
    def broadcast_at_axis(
        g: Builder, a: Value, b: Value, *, axis: int | None = None, broadcast: int, consumed_inputs: Any = ()
    ) -> Value:
        return getattr(g, op_type)(a, _align_operand(g, b, a, axis) if broadcast and axis is not None else b)


def _register_recurrent_operator(op_type: str) -> None:
    @decomposition(op_type, until=6)
    def drop_output_sequence(
        g: Builder, *inputs: Value | None, output_sequence: int, output_count: int, **rest: Any
    ) -> tuple[Value, ...]:
        return getattr(g, op_type)(*inputs, outputs=output_count, **rest)


def _register_lp_pool(op_type: str) -> None:
    @decomposition(op_type, until=1)
    def convert_norm_order(g: Builder, x: Value, *, p: float, **rest: Any) -> Value:
        if p != int(p):
            raise ValueError(f"p must be an integer, not {p}")
        return getattr(g, op_type)(x, p=int(p), **rest)


for _op_type in ("GRU", "LSTM", "RNN"):
    _register_recurrent_operator(_op_type)
for _op_type in ("GlobalLpPool", "LpPool"):
    _register_lp_pool(_op_type)
for _op_type in _CONSUMED_INPUTS_OPS.split():
    _register_consumed_inputs(_op_type)
for _op_type in _AXIS_BROADCAST_OPS.split():
    _register_axis_broadcast(_op_type)


@decomposition("PRelu", until=6)
def prelu(g: Builder, x: Value, slope: Value, *, consumed_inputs: Any = ()) -> Value:
    """Treat a `slope` of rank 1 as one value per channel."""
    is_per_channel = slope.info.rank == 1 and x.info.rank > 1
    return g.PRelu(x, _align_operand(g, slope, x, 1) if is_per_channel else slope)


@decomposition("Gemm", until=6)
def gemm(g: Builder, a: Value, b: Value, c: Value, *, broadcast: int, **rest: Any) -> Value:
    return g.Gemm(a, b, c, **rest)


@decomposition("BatchNormalization", until=6)
def batch_normalization(
    g: Builder, *inputs: Value, consumed_inputs: Any = (), is_test: int, output_count: int, **rest: Any
) -> tuple[Value, ...]:
    return g.BatchNormalization(*inputs, opset=7, outputs=output_count, **rest)


@decomposition("Dropout", until=6)
def dropout(g: Builder, x: Value, *, consumed_inputs: Any = (), is_test: int, ratio: float) -> tuple[Value, ...]:
    return g.Dropout(x, opset=7, outputs=2, ratio=ratio)


@decomposition("Reshape", until=4)
def reshape(g: Builder, x: Value, *, consumed_inputs: Any = (), shape: Any = ()) -> Value:
    return g.Reshape(x, np.array(shape, np.int64))


@decomposition("Concat", until=3)
def concat(g: Builder, *parts: Value, axis: int = 1) -> Value:
    return g.Concat(*parts, axis=axis)


@decomposition("Split", until=1)
def split(g: Builder, x: Value, split: Any = None, *, axis: int = 0, output_count: int) -> tuple[Value, ...]:
    sizes = g.Cast(split, to=_INT64) if isinstance(split, Value) else split
    return g.Split(x, sizes, axis=axis, opset=13, outputs=output_count)


@decomposition("Tile", until=5)
def tile(g: Builder, x: Value, tiles: Value, axis: Value) -> Value:
    count, index = (g.Reshape(g.Cast(v, to=_INT64), [1]) for v in (tiles, axis))
    return g.Tile(x, g.ScatterElements(np.ones(x.info.rank, np.int64), index, count))


@decomposition("Pad", until=1)
def pad(g: Builder, x: Value, *, mode: str, paddings: Any, value: float) -> Value:
    return g.Pad(x, opset=2, mode=mode, pads=paddings, value=value)


@decomposition("Upsample", until=6)
def upsample(g: Builder, x: Value, *, height_scale: float, mode: str, width_scale: float) -> Value:
    mode = "linear" if mode == "bilinear" else mode
    return g.Upsample(x, opset=7, mode=mode, scales=[1.0, 1.0, height_scale, width_scale])
