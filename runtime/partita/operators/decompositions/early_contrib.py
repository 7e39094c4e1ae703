"""The early com.microsoft operators, most of which were later standardized in another form."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from partita.ir.dims import may_equal
from partita.ir.graph import Value
from partita.operators.decompositions import experimental
from partita.operators.decompositions.builder import MICROSOFT, Builder, decomposition

register_contrib = partial(decomposition, domain=MICROSOFT, dtypes=("float32",))

# Each activation's parameters, in the order of FusedConv's `activation_params`.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _get_parameter_names(activation: str) -> tuple[str, ...]:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation {activation!r} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[activation]


def _apply_activation(g: Builder, x: Value, activation: str, arguments: dict[str, Any]) -> Value:
    parameters: dict[str, Any] = {name: arguments.get(name) for name in _get_parameter_names(activation)}
    if None in parameters.values():
        raise ValueError(f"activation {activation} needs {' and '.join(parameters)}, but has {parameters}")
    match activation:
        case "Clip":
            return g.Clip(x, *(g.make_like(bound, x) for bound in parameters.values()))
        case "ScaledTanh":
            return experimental.scaled_tanh(g, x, **parameters)
        case "ParametricSoftplus":
            return experimental.parametric_softplus(g, x, **parameters)
    return getattr(g, activation)(x, **parameters)


@register_contrib("FusedConv")
def fused_conv(
    g: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **conv: Any,
) -> Value:
    y = g.add_optional(g.Conv(x, w, bias, **conv), residual)
    if not activation:
        return y
    arguments = dict(zip(_get_parameter_names(activation), activation_params, strict=False))
    return _apply_activation(g, y, activation, arguments)


@register_contrib("FusedGemm")
def fused_gemm(
    g: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **gemm: Any,
) -> Value:
    arguments = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _apply_activation(g, g.Gemm(a, b, c, **gemm), activation, arguments)


@register_contrib("SampleOp")
def sample_op(g: Builder, x: Value) -> Value:
    return g.Identity(x)


@register_contrib("ExpandDims", dtypes=("any",))
def expand_dims(g: Builder, x: Value, axis: Value) -> Value:
    return g.Unsqueeze(x, g.Reshape(g.Cast(axis, to=TensorProto.INT64), [1]))


@register_contrib("Range", dtypes=("float32", "float64", "int16", "int32", "int64"))
def range_(g: Builder, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return g.Range(*(g.to_scalar(x) for x in (start, limit, delta or g.make_like(1, start))))


@register_contrib("GatherND", dtypes=("any",))
def gather_nd(g: Builder, data: Value, indices: Value) -> Value:
    return g.GatherND(data, g.Cast(indices, to=TensorProto.INT64))


@register_contrib("Pad")
def pad(g: Builder, x: Value, pads: Value, value: Value | None = None, *, mode: str = "constant") -> Value:
    return g.Pad(x, g.Reshape(pads, [-1]), value and g.to_scalar(value), mode=mode)


@register_contrib("Unique")
def unique(g: Builder, x: Value) -> tuple[Value, Value, Value]:
    if x.info.rank != 1:
        raise ValueError(f"the input must have rank 1, not {x.info.rank}")
    values, _, inverse, counts = g.Unique(x, sorted=0, outputs=4)
    return values, inverse, counts


@register_contrib("ConvTransposeWithDynamicPads")
def conv_transpose_with_dynamic_pads(
    g: Builder,
    x: Value,
    w: Value,
    pads: Value | None = None,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    **conv: Any,
) -> Value:
    if pads is None or auto_pad != "NOTSET":
        return g.ConvTranspose(x, w, bias, auto_pad=auto_pad, **conv)
    if pads.constant is not None:
        return g.ConvTranspose(x, w, bias, pads=pads.constant.ravel().tolist(), **conv)
    # A transposed convolution's pads crop its result.
    spatial_axes = np.arange(2, w.info.rank)
    y = g.Pad(g.ConvTranspose(x, w, **conv), g.Neg(pads), None, spatial_axes)
    if bias is None:
        return y
    shape = g.Concat(g.Shape(y, start=1, end=2), np.ones_like(spatial_axes), axis=0)
    return g.Add(y, g.Reshape(bias, shape))


@register_contrib("WordConvEmbedding")
def word_conv_embedding(
    g: Builder,
    ids: Value,
    w: Value,
    bias: Value,
    table: Value,
    *,
    embedding_size: int = -1,
    conv_window_size: int = -1,
    char_embedding_size: int = -1,
) -> Value:
    """Return zeros for a word with no characters."""
    if (ids.info.rank, w.info.rank, table.info.rank) != (2, 4, 2):
        raise ValueError(f"ids, weights and table are {ids.info}, {w.info} and {table.info}; expected ranks 2, 4 and 2")
    filters, _, window, char_width = w.info.dims
    for name, declared, size in (
        ("embedding_size", embedding_size, filters),
        ("conv_window_size", conv_window_size, window),
        ("char_embedding_size", char_embedding_size, char_width),
        ("the table's width", table.info.dims[1], char_width),
    ):
        if not may_equal(declared, size) and not may_equal(declared, -1):
            raise ValueError(f"{name} is {declared} but the weights have {size}")
    embedded = g.Unsqueeze(g.gather_rows(table, ids), [1])
    responses = g.Squeeze(g.Conv(embedded, w, bias), [3])  # [words, filters, positions]

    # The first window is always valid, and a later one only if it ends inside the word.
    lengths = g.ReduceSum(g.Cast(g.Greater(ids, g.make_like(0, ids)), to=TensorProto.INT64), [1])
    last = g.Max(g.Sub(lengths, g.Shape(w, start=2, end=3)), 0)
    positions = g.Range(0, g.to_scalar(g.Shape(responses, start=2)), 1)
    is_valid = g.Unsqueeze(g.LessOrEqual(positions, last), [1])
    maxima = g.ReduceMax(g.Where(is_valid, responses, g.make_like(-np.inf, w)), [2], keepdims=0)
    return g.Where(g.Greater(lengths, 0), g.Tanh(maxima), g.make_like(0, w))
