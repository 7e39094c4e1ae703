"""The com.microsoft operator DynamicQuantizeLSTM."""

from typing import Any

import numpy as np

from partita_cpu.reference.math.matmul import matmul
from partita_cpu.reference.nn.rnn import MatMulFunction, Operand, Outputs, create_lstm_cell, get_axis_size
from partita_cpu.reference.nn.rnn_driver import RnnDriver
from partita_cpu.reference.quantized.quantization import dynamic_quantize_linear
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_shape


def _create_quantized_matmul(weight: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> MatMulFunction:
    """Return a function that dynamically quantizes its operand and multiplies it by the 8-bit `weight`."""
    # Sums of integers are exact in float64, and the weights are converted once for all steps.
    centered = weight.astype(np.float64) - zero_point

    def multiply_quantized(x: np.ndarray) -> np.ndarray:
        quantized, x_scale, x_zero_point = dynamic_quantize_linear(x)
        sums = matmul(quantized.astype(np.float64) - x_zero_point, centered)
        return sums.astype(np.float32) * (x_scale * scale)

    return multiply_quantized


@register_kernel("DynamicQuantizeLSTM", domain="com.microsoft", dtypes=("float32",))
def dynamic_quantize_lstm(
    x: np.ndarray,
    w: np.ndarray,
    r: np.ndarray,
    b: Operand,
    sequence_lens: Operand,
    initial_h: Operand,
    initial_c: Operand,
    p: Operand,
    w_scale: np.ndarray,
    w_zero_point: np.ndarray,
    r_scale: np.ndarray,
    r_zero_point: np.ndarray,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> Outputs:
    driver = RnnDriver(x, get_axis_size("R", r, axis=1), "LSTM", **attributes)
    columns = 4 * driver.hidden_size
    check_shape("W", w, driver.direction_count, driver.input_size, columns)
    check_shape("R", r, driver.direction_count, driver.hidden_size, columns)
    parameters = {"W_scale": w_scale, "W_zero_point": w_zero_point, "R_scale": r_scale, "R_zero_point": r_zero_point}
    for name, parameter in parameters.items():
        per_column = [columns] if parameter.ndim > 1 else []
        check_shape(name, parameter, driver.direction_count, *per_column)

    def create_matmuls(index: int) -> tuple[MatMulFunction, MatMulFunction]:
        return (
            _create_quantized_matmul(w[index], w_scale[index], w_zero_point[index]),
            _create_quantized_matmul(r[index], r_scale[index], r_zero_point[index]),
        )

    create_step = create_lstm_cell(driver, create_matmuls, b, p, input_forget)
    return driver.run_cell(create_step, sequence_lens, {"initial_h": initial_h, "initial_c": initial_c})
