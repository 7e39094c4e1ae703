"""MatMulNBits, for back ends that read the packed n-bit weight directly."""

import numpy as np

from partita.ir.dtypes import FLOAT16, FLOAT32
from partita.ir.graph import Node, Value
from partita.ir.value_info import ValueInfo
from partita.operators.decompositions.quantized.blockwise import is_input_quantized
from partita_compiler.ir import tensors
from partita_compiler.ir.tensors import NBitsWeight, Tensor, Weight, find_loads, get_indices, make_axes, reshape_tensor
from partita_compiler.lowering.common import map_elements
from partita_compiler.lowering.registry import lowering

_UINT8 = np.dtype(np.uint8)
_BLOCK_SIZES = (16, 32, 64, 128, 256)


def _is_supported(node: Node) -> bool:
    """Return whether the packed kernel supports `node`. Other nodes are decomposed, which also validates them."""
    a, b, scales, zero_points, g_idx, bias = (*node.inputs, None, None, None)[:6]
    attributes = node.attributes
    reduction_size, columns = attributes["K"], attributes["N"]
    size, bits = attributes["block_size"], attributes.get("bits", 4)

    def is_constant(x: Value | None, dtype: np.dtype | None, count: int) -> bool:
        array = x and x.constant
        if not isinstance(array, np.ndarray) or array.size != count:
            return False
        is_widened = node.has_half_constants and array.dtype == FLOAT16
        return dtype == (FLOAT32 if is_widened else array.dtype)

    if not (a and a.dtype in (FLOAT32, FLOAT16) and bits in (2, 4, 8) and size in _BLOCK_SIZES):
        return False
    blocks, remainder = divmod(reduction_size, size)
    return (
        min(blocks, columns) > 0
        and not (remainder or g_idx or attributes.get("weight_prepacked"))
        and attributes.get("accuracy_level", 0) in range(5)
        and is_constant(b, _UINT8, columns * reduction_size * bits // 8)
        and is_constant(scales, a.dtype, columns * blocks)
        and (not zero_points or is_constant(zero_points, _UINT8, columns * -(-blocks * bits // 8)))
        and (not bias or is_constant(bias, a.dtype, columns))
    )


def _get_weight_array(x: Tensor) -> np.ndarray:
    """Return the array of the weight `x`, skipping any upcast."""
    while not isinstance(x.source, Weight):
        [x] = (load.tensor for load in find_loads(x.source))
    return x.source.array


@lowering(
    "MatMulNBits",
    domain="com.microsoft",
    primitive=NBitsWeight,
    predicate=_is_supported,
    limits="constant weights in whole blocks of up to 256, packed zero points, and no g_idx",
)
def matmul_n_bits(
    out: ValueInfo,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    axes, (reduction_axis,) = make_axes(out.dims), make_axes((K,))
    *rows, column = get_indices(axes)
    zero_point_array = _get_weight_array(zero_points) if zero_points else None
    quantizes_input = is_input_quantized(accuracy_level, _get_weight_array(scales).dtype, K, block_size)
    nbits_weight = NBitsWeight(bits, block_size, _get_weight_array(scales), zero_point_array, quantizes_input)
    packed_byte = reshape_tensor(b, (N, K * bits // 8))[[column, reduction_axis.dim // (8 // bits)]]
    contraction = tensors.Contraction(
        axes, (reduction_axis,), a[[*rows, reduction_axis.dim]], packed_byte, None, nbits_weight
    )
    result = Tensor(FLOAT32, out.dims, contraction)
    return map_elements(lambda p, addend: p + addend, result, reshape_tensor(bias, (N,))) if bias else result
