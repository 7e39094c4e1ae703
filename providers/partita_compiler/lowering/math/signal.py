"""MelWeightMatrix. The Fourier transforms run on SciPy's FFT in the NumPy tier."""

from partita.ir.dtypes import FLOAT32, FLOAT64
from partita.ir.value_info import ValueInfo, get_scalar
from partita_compiler.ir.scalars import Index, Scalar, apply_function, make_cast, make_select
from partita_compiler.ir.tensors import Indices, Tensor, compute_tensor, copy_tensor
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.validation import require_conditions


@lowering(
    "MelWeightMatrix", since=17, predicate=lambda node: node.outputs[0].dtype == FLOAT32, limits="a float32 result"
)
def mel_weight_matrix(
    out: ValueInfo,
    num_mel_bins: ValueInfo,
    dft_length: ValueInfo,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int,
) -> Tensor:
    (bin_count, bands), length = out.dims, get_scalar(dft_length)
    if length < 1:
        raise ValueError(f"dft_length is {length}; expected at least 1")
    rate, low, high = (make_cast(x.load_scalar(), FLOAT64) for x in (sample_rate, lower_edge_hertz, upper_edge_hertz))

    def convert_hertz_to_bin(hertz: Scalar) -> Scalar:
        return make_cast(Index(length + 1), FLOAT64) * hertz / rate

    def compute_edge(i: Indices) -> Scalar:
        fraction = make_cast(Index(i[0]), FLOAT64) / make_cast(Index(bands + 2), FLOAT64)
        hertz = (700 + low) * apply_function("pow", (700 + high) / (700 + low), fraction) - 700
        conditions = (
            rate >= 1,
            low >= 0,
            low <= high,
            convert_hertz_to_bin(high) < make_cast(Index(bin_count), FLOAT64),
        )
        return require_conditions(conditions, make_cast(apply_function("floor", convert_hertz_to_bin(hertz)), FLOAT32))

    edges = copy_tensor(compute_tensor((bands + 2,), compute_edge))

    def compute_weight(i: Indices) -> Scalar:
        bin_index = make_cast(Index(i[0]), FLOAT32)
        left, center, right = (edges[[i[1] + k]] for k in range(3))
        width = apply_function("max", make_select(bin_index < center, center - left, right - center), 1)
        return apply_function("max", (width - apply_function("abs", bin_index - center)) / width, 0)

    return compute_tensor(out.dims, compute_weight)
