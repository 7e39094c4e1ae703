"""FlexAttention: attention whose scores and probabilities are modified by subgraphs."""

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Undecided
from partita.ir.graph import Graph, Value
from partita.operators.decompositions.attention.core import repeat_heads
from partita.operators.decompositions.builder import Builder, decomposition


@decomposition("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    *,
    prob_mod: Graph | None = None,
    scale: float | None = None,
    score_mod: Graph | None = None,
    softmax_precision: int | None = None,
) -> Value:
    if q.dtype is None:
        raise Undecided
    if any(x.info.rank != 4 for x in (q, k, v)):
        raise ValueError(f"Q, K and V must have rank 4, but are {q.info}, {k.info} and {v.info}")
    compute_dtype = dtypes.FLOAT64 if q.dtype == dtypes.FLOAT64 else dtypes.FLOAT32

    def widen_input(x: Value) -> Value:
        return g.Cast(x, to=dtypes.to_onnx(compute_dtype))

    def match_heads(x: Value) -> Value:
        return x if x.info.dims[1] == q.info.dims[1] else repeat_heads(g, x, g.Shape(q, start=1, end=2))

    scores = g.MatMul(widen_input(q), g.Transpose(match_heads(widen_input(k)), perm=[0, 1, 3, 2]))
    if scale is None:
        scores = g.Div(scores, g.Sqrt(widen_input(g.Shape(q, start=3))))
    else:
        scores = g.Mul(scores, np.array(scale, compute_dtype))
    scores = g.Cast(scores, to=softmax_precision or dtypes.to_onnx(compute_dtype))
    if score_mod:
        [scores] = g.inline_graph(score_mod, scores)
    probabilities = g.Softmax(scores, axis=-1)
    if prob_mod:
        [probabilities] = g.inline_graph(prob_mod, probabilities)
    result = g.MatMul(widen_input(probabilities), match_heads(widen_input(v)))
    return g.Cast(result, to=dtypes.to_onnx(q.dtype))
