"""Selecting, joining, filling and scaling numeric features."""

import math
from collections.abc import Sequence

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Value
from partita.operators.decompositions.builder import Builder
from partita.operators.decompositions.ml.common import check_features, register_ml, to_rows


def _make_feature_vector(g: Builder, x: Value, name: str, values: Sequence[float]) -> Value:
    """Convert `values`, a single value or one per feature, to a constant with the dtype of `x`."""
    if not values:
        raise ValueError(f"{name} is empty; expected one value, or one per feature")
    if len(values) == 1:
        return g.make_like(values[0], x)
    check_features(x, name, len(values))
    # Reshaping fails on a width that is known only at run time and would otherwise broadcast.
    return g.Reshape(g.make_like(values, x), g.Shape(x, start=-1))


@register_ml("Scaler")
def scaler(g: Builder, x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Value:
    x = g.cast_to(x, dtypes.FLOAT64 if x.dtype in (None, dtypes.FLOAT64) else dtypes.FLOAT32)
    centred = g.Sub(x, _make_feature_vector(g, x, "offset", offset))
    return g.cast_to(g.Mul(centred, _make_feature_vector(g, x, "scale", scale)), dtypes.FLOAT32)


@register_ml("Normalizer")
def normalizer(g: Builder, x: Value, *, norm: str) -> Value:
    # MAX uses the maximum value, not the maximum magnitude.
    reductions = {"MAX": g.ReduceMax, "L1": g.ReduceL1, "L2": g.ReduceL2}
    if norm not in reductions:
        raise ValueError(f"norm {norm!r} is not one of {', '.join(reductions)}")
    x = g.cast_to(x, dtypes.FLOAT32)
    size = reductions[norm](x, [-1])
    return g.Div(x, g.Where(g.Equal(size, g.make_like(0, x)), g.make_like(1, x), size))


@register_ml("Binarizer")
def binarizer(g: Builder, x: Value, *, threshold: float) -> Value:
    real = x if x.dtype is not None and x.dtype in dtypes.FLOATS else g.cast_to(x, dtypes.FLOAT64)
    return g.Where(g.Greater(real, g.make_like(threshold, real)), g.make_like(1, x), g.make_like(0, x))


@register_ml("Imputer")
def imputer(
    g: Builder,
    x: Value,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
) -> Value:
    if bool(imputed_value_floats) == bool(imputed_value_int64s):
        raise ValueError(
            f"imputed_value_floats is {list(imputed_value_floats)} and imputed_value_int64s is"
            f" {list(imputed_value_int64s)}; expected exactly one to be set"
        )
    name = "imputed_value_floats" if imputed_value_floats else "imputed_value_int64s"
    if x.dtype is not None and (x.dtype in dtypes.INTEGERS) != bool(imputed_value_int64s):
        raise ValueError(f"{name} does not match the input dtype {x.dtype}")
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = g.IsNaN(x) if math.isnan(replaced) else g.Equal(x, g.make_like(replaced, x))
    values = imputed_value_floats or imputed_value_int64s
    return g.Where(is_missing, _make_feature_vector(g, x, name, values), x)


@register_ml("ArrayFeatureExtractor")
def array_feature_extractor(g: Builder, x: Value, indices: Value) -> Value:
    if indices.constant is not None and (indices.constant < 0).any():
        raise ValueError(f"index {indices.constant.min()} is negative")
    if x.shape is not None and len(x.shape) == 1:
        return g.Gather(x, g.Reshape(indices, [1, -1]))  # A vector becomes one row.
    selected = g.Gather(x, g.Reshape(indices, [-1]), axis=-1)
    return selected if x.shape else g.Expand(selected, [1, 1])


@register_ml("FeatureVectorizer")
def feature_vectorizer(g: Builder, *inputs: Value, inputdimensions: Sequence[int]) -> Value:
    if len(inputs) != len(inputdimensions):
        raise ValueError(f"inputdimensions has {len(inputdimensions)} values; expected {len(inputs)}, one per input")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = to_rows(g, g.Flatten(x, axis=1) if x.shape and len(x.shape) > 2 else x)
        padding = g.Sub([width], g.Shape(rows, start=1))  # If negative, it crops.
        parts.append(g.Pad(rows, g.Concat(np.zeros(3, np.int64), padding, axis=0)))
    return g.Concat(*parts, axis=1)
