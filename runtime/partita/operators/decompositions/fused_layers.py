"""The fused normalization, GELU and matmul operators of onnxruntime's transformer optimizer."""

from partita.ir import dtypes
from partita.ir.dims import Undecided
from partita.ir.graph import Value
from partita.operators.decompositions.builder import MICROSOFT, Builder, decomposition
from partita.operators.geometry.shape_ops import normalize_axis


def _compute_inverse_rms(g: Builder, x: Value, axis: int, epsilon: float) -> Value:
    first = axis if axis < 0 else normalize_axis(axis, x.info.rank) - x.info.rank
    mean_square = g.ReduceMean(g.Mul(x, x), list(range(first, 0)))
    return g.Reciprocal(g.Sqrt(g.Add(mean_square, g.make_like(epsilon, x))))


@decomposition("LayerNormalization", until=16)
def layer_normalization_before_opset_17(
    g: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int,
) -> tuple[Value, ...]:
    """Follow onnxruntime's operator, whose result has the dtype of `scale`, not of `x`."""
    if x.dtype is None or scale.dtype is None:
        raise Undecided
    dtype = max(x.dtype, scale.dtype, key=lambda dtype: dtype.itemsize)
    operands = (value and g.cast_to(value, dtype) for value in (x, scale, bias))
    result, *statistics = g.LayerNormalization(
        *operands, axis=axis, epsilon=epsilon, stash_type=stash_type, outputs=output_count
    )
    return g.cast_like(result, scale), *statistics


@decomposition("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    g: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, output_count: int
) -> Value | tuple[Value, Value]:
    result = g.RMSNormalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if output_count == 1:
        return result
    inverse = _compute_inverse_rms(g, x, axis, epsilon)
    return result, g.cast_to(inverse, dtypes.from_onnx(stash_type))


def _add_skip(g: Builder, x: Value, skip: Value, bias: Value | None) -> Value:
    # Add the bias first, because it fuses into the matmul that usually precedes this node.
    return g.Add(g.add_optional(x, bias and g.check_shape("bias", bias, None)), skip)


@decomposition("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    g: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    skip_sum = _add_skip(g, x, skip, bias)
    gamma = g.check_shape("gamma", gamma, None)
    return *g.LayerNormalization(skip_sum, gamma, beta, epsilon=epsilon, outputs=3), skip_sum


@decomposition("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    g: Builder, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    skip_sum = _add_skip(g, x, skip, bias)
    result = g.RMSNormalization(skip_sum, g.check_shape("gamma", gamma, None), epsilon=epsilon)
    inverse = g.cast_to(_compute_inverse_rms(g, skip_sum, -1, epsilon), dtypes.FLOAT32)
    mean = g.ConstantOfShape(g.Shape(inverse))  # RMS normalization subtracts no mean.
    return result, mean, inverse, skip_sum


@decomposition("Gelu", domain=MICROSOFT)
def gelu(g: Builder, x: Value) -> Value:
    return g.Gelu(x)


@decomposition("BiasGelu", domain=MICROSOFT)
def bias_gelu(g: Builder, x: Value, bias: Value) -> Value:
    return g.Gelu(g.Add(x, g.check_shape("bias", bias, None)))


@decomposition("FastGelu", domain=MICROSOFT)
def fast_gelu(g: Builder, x: Value, bias: Value | None = None) -> Value:
    return g.Gelu(g.add_optional(x, bias and g.check_shape("bias", bias, None)), approximate="tanh")


@decomposition("QuickGelu", domain=MICROSOFT)
def quick_gelu(g: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return g.Mul(x, g.Sigmoid(g.scale_by(x, alpha)))


@decomposition("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    g: Builder,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    result = g.MatMul(_transpose_operand(g, a, transA, transBatchA), _transpose_operand(g, b, transB, transBatchB))
    return g.scale_by(result, alpha)


def _transpose_operand(g: Builder, x: Value, transposes: int, transposes_batch: int) -> Value:
    """Permute `x` to [batch..., rows, columns]. With `transposes_batch`, its batch axes are between the other two."""
    if not (transposes or transposes_batch):
        return x
    if x.shape is None and not transposes_batch:  # With the batch axes merged, the rank does not matter.
        rows, columns = g.get_size(x, -2), g.get_size(x, -1)
        transposed = g.Transpose(g.reshape_to(x, -1, rows, columns), perm=[0, 2, 1])
        return g.reshape_to(transposed, g.Shape(x, end=-2), columns, rows)
    order = list(range(x.info.rank))
    if transposes_batch:
        if len(order) < 3:
            raise ValueError(f"transBatch needs a batch axis, but an input is {x.info}")
        order = [*order[1:-1], 0, order[-1]]
    if transposes:
        order[-2:] = order[-2:][::-1]
    return g.Transpose(x, perm=order)
