"""onnxruntime's DynamicQuantizeLSTM: the input is quantized once, and the state at every step.

The zero points are applied after accumulation, as in `int8/contractions.py`. A back end without int8 instructions
multiplies the quantized values minus their zero points in float32.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from partita.ir.dtypes import FLOAT32, INT32
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo
from partita_compiler.ir import tensors
from partita_compiler.ir.scalars import Index, Scalar, make_cast, make_select
from partita_compiler.ir.templates import GateProjection, Phase, QuantizedStateSum, RecurrentState, StateExtremum
from partita_compiler.ir.tensors import Tensor, compute_tensor, make_weight, reshape_tensor, transpose_tensor
from partita_compiler.lowering.nn.rnn import RNN_TRAITS, Cell, OptionalTensor, build_lstm, is_supported_rnn
from partita_compiler.lowering.quantized.integer import matmul_integer
from partita_compiler.lowering.quantized.quantization import dynamic_quantize_linear, quantize_scalar
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.validation import check_shape

_UINT8 = np.dtype(np.uint8)
_MAX_HIDDEN_SIZE = 4096  # The quantized state of a batch block must fit in per-thread scratch memory.


class _QuantizedWeights(NamedTuple):
    values: np.ndarray  # [direction, reduction, column]
    scale: np.ndarray  # [direction, column]
    zero_point: np.ndarray

    @classmethod
    def from_tensors(cls, *operands: Tensor) -> "_QuantizedWeights":
        quantized_values, *parameters = (x.source.array for x in operands if isinstance(x.source, tensors.Weight))
        directions, _, columns = quantized_values.shape
        for shape in (parameter.shape for parameter in parameters):
            if shape not in (expected := ((directions,), (directions, columns))):
                raise ValueError(f"a scale or zero point has shape {shape}; expected one of {expected}")
        dtype, zero_point_dtype = quantized_values.dtype, parameters[1].dtype
        if dtype.itemsize != 1 or zero_point_dtype != dtype:
            raise ValueError(f"the weight is {dtype} and its zero point {zero_point_dtype}; expected one 8-bit dtype")
        per_direction = (p.reshape(directions, -1) for p in parameters)
        return cls(quantized_values, *(np.broadcast_to(p, (directions, columns)).copy() for p in per_direction))


class _QuantizedCell(Cell):
    def __init__(
        self,
        operands: tuple[Tensor, _QuantizedWeights, _QuantizedWeights, OptionalTensor, OptionalTensor],
        int8_operand_dtype: np.dtype | None,
        attributes: Mapping[str, Any],
    ) -> None:
        x, self._w, r, b, self._lengths = operands
        self._int8_operand_dtype, self._r_scale = int8_operand_dtype, make_weight(r.scale)
        low, high = StateExtremum(False), StateExtremum(True)
        self._scale = make_select(high > low, (high - low) / 255, 1)
        zero_point = make_cast(quantize_scalar(-low, self._scale, 0, _UINT8), FLOAT32)
        quantized_state = make_cast(quantize_scalar(RecurrentState(0), self._scale, zero_point, _UINT8), INT32)
        if int8_operand_dtype is None:
            self._quantized_state = make_cast(quantized_state, FLOAT32) - zero_point
            r_values = r.values.astype(FLOAT32) - r.zero_point[:, None]
        else:
            shift, r_shift = np.iinfo(int8_operand_dtype).min, -128 - np.iinfo(r.values.dtype).min
            self._quantized_state = make_cast(quantized_state + shift, int8_operand_dtype)
            self._zero_point = make_cast(zero_point, INT32) + shift
            r_values = (r.values.astype(np.int16) + r_shift).astype(np.int8)
            self._r_zero_point = r.zero_point.astype(INT32) + r_shift
            self._r_sums = make_weight(r_values.sum(1, INT32) - r_values.shape[1] * self._r_zero_point)
        w_rows, r_rows = (transpose_tensor(make_weight(m), (0, 2, 1)) for m in (self._w.values, r_values))
        super().__init__("LSTM", 4, (x, w_rows, r_rows, b), attributes)

    def _project_input(self, x: Tensor, w: Tensor) -> Tensor:
        unused = ValueInfo()
        quantized_values, scale, zero_point = dynamic_quantize_linear(unused, self._mask_unused_steps(x))
        matrix, w_zero = make_weight(np.hstack(list(self._w.values))), make_weight(self._w.zero_point.ravel())
        operands = quantized_values, matrix, zero_point, w_zero
        sums = matmul_integer(unused, *operands, int8_operand_dtype=self._int8_operand_dtype)
        scales = make_weight(self._w.scale.ravel())
        dequantized = compute_tensor(
            sums.shape, lambda i: make_cast(sums[i], FLOAT32) * (scale.load_scalar() * scales[i[2:]])
        )
        return reshape_tensor(dequantized, (*x.shape[:2], *w.shape[:2]))

    def _mask_unused_steps(self, x: Tensor) -> Tensor:
        """Zero the steps after the longest sequence, so that they do not affect the input's quantization range."""
        if (lengths := self._lengths) is None:
            return x
        check_shape("sequence_lens", lengths, x.shape[1])
        max_length = compute_tensor((), lambda _: tensors.make_reduction("max", lengths.shape, lengths.__getitem__))
        return compute_tensor(
            x.shape, lambda i: make_select(make_cast(Index(i[0]), lengths.dtype) < max_length.load_scalar(), x[i], 0)
        )

    def _get_recurrent_matmul(self, gate: int) -> Scalar:
        projection: Scalar = super()._get_recurrent_matmul(gate)
        if self._int8_operand_dtype is not None:
            projection = GateProjection(gate, INT32) - self._zero_point * self.load_parameter(self._r_sums, gate)
            if self._r_zero_point.any():
                projection -= QuantizedStateSum() * self.load_parameter(make_weight(self._r_zero_point), gate)
        return make_cast(projection, FLOAT32) * (self._scale * self.load_parameter(self._r_scale, gate))

    def create_phase(self, operand: int, gates: range, state_updates: Mapping[int, Scalar]) -> Phase:
        return replace(super().create_phase(operand, gates, state_updates), quantized_state=self._quantized_state)


def _has_constant_weights(node: Node) -> bool:
    weights = [*node.inputs[1:3], *node.inputs[8:]]
    if not all(value and value.constant is not None and value.constant.size for value in weights):
        return False
    return is_supported_rnn(node) and 0 < node.attributes.get("hidden_size", 0) <= _MAX_HIDDEN_SIZE


_TRAITS: dict[str, Any] = RNN_TRAITS | {
    "since": 1,
    "predicate": _has_constant_weights,
    "limits": f"as LSTM, with constant weights and a hidden_size of up to {_MAX_HIDDEN_SIZE}",
}


@lowering("DynamicQuantizeLSTM", domain="com.microsoft", provider_attributes=["int8_operand_dtype"], **_TRAITS)
def dynamic_quantize_lstm(
    out: ValueInfo,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: OptionalTensor,
    sequence_lens: OptionalTensor,
    initial_h: OptionalTensor,
    initial_c: OptionalTensor,
    p: OptionalTensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    r_scale: Tensor,
    r_zero_point: Tensor,
    *,
    input_forget: int = 0,
    int8_operand_dtype: np.dtype | None = None,
    **attributes: Any,
) -> list[Tensor]:
    w_weights = _QuantizedWeights.from_tensors(w, w_scale, w_zero_point)
    r_weights = _QuantizedWeights.from_tensors(r, r_scale, r_zero_point)
    cell = _QuantizedCell((x, w_weights, r_weights, b, sequence_lens), int8_operand_dtype, attributes)
    return build_lstm(cell, sequence_lens, initial_h, initial_c, p, input_forget)
