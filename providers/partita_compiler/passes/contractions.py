"""Build a sum of products as a `Reduce`, a `Contraction` or fused `Attention`, whichever is fastest."""

from collections.abc import Callable

from partita.ir import dtypes
from partita.ir.dims import Shape
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import Reduce, Scalar
from partita_compiler.ir.tensors import Compute, Contraction, Convolution, Indices, Tensor
from partita_compiler.passes.attention_fusion import match_attention

INT8_GROUP_SIZE = 4  # Dot-product instructions add this many adjacent products into each sum.

Factor = Callable[[Indices, Indices], Scalar]  # Takes the result's indices and the reduction indices.


def make_contraction(
    shape: Shape, reduction_shape: Shape, left: Factor, right: Factor, convolution: Convolution | None = None
) -> Tensor:
    axes, reduced_axes = tensors.make_axes(shape), tensors.make_axes(reduction_shape)
    a, b = (factor(tensors.get_indices(axes), tensors.get_indices(reduced_axes)) for factor in (left, right))
    reduced_axes = tensors.drop_unit_axes(reduced_axes)
    if 0 in reduction_shape:
        return Tensor(a.dtype, shape, Compute(axes, scalars.make_literal(0, a.dtype)))
    if not reduced_axes:
        return Tensor(a.dtype, shape, Compute(axes, a * b))
    if a.dtype == dtypes.FLOAT32:
        if attention := match_attention(axes, reduced_axes, a, b):
            return Tensor(a.dtype, shape, attention)
        # A matrix-vector product reads each element once and gains nothing from tiling, unless it has a weight to pack.
        has_rows, has_columns = tensors.find_exclusive_axes(axes, a, b), tensors.find_exclusive_axes(axes, b, a)
        if convolution or (has_columns and (has_rows or tensors.is_weight(b) or tensors.match_upcast_weight(b))):
            return Tensor(a.dtype, shape, Contraction(axes, reduced_axes, a, b, convolution))
    return Tensor(a.dtype, shape, Compute(axes, Reduce("add", reduced_axes, a * b)))


def make_int8_contraction(shape: Shape, reduction_shape: Shape, left: Factor, right: Factor) -> Tensor:
    """Build an int32 sum of 8-bit products. `reduction_shape[-1]` must be a multiple of `INT8_GROUP_SIZE`."""
    axes, reduced_axes = tensors.make_axes(shape), tensors.make_axes(reduction_shape)
    a, b = (factor(tensors.get_indices(axes), tensors.get_indices(reduced_axes)) for factor in (left, right))
    return Tensor(dtypes.INT32, shape, Contraction(axes, tensors.drop_unit_axes(reduced_axes), a, b))
