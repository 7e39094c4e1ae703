"""The optimizers of ai.onnx.preview.training."""

from collections.abc import Callable, Sequence

import numpy as np

from partita_cpu.reference.precision import cast_array
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import get_option, to_scalar

DOMAIN = "ai.onnx.preview.training"
Arrays = tuple[np.ndarray, ...]


def _update_parameters(
    apply_update: Callable[..., Arrays],
    operands: Sequence[np.ndarray],
    tensors_per_parameter: int,
    norm_coefficient: float,
) -> Arrays:
    """Call `apply_update` on each parameter, its regularized gradient and its accumulators.

    Operands and results are grouped by role: all parameters, then all gradients, and so on.
    """
    count, remainder = divmod(len(operands), tensors_per_parameter)
    if remainder or not count:
        raise ValueError(f"the node has {len(operands)} tensor inputs; expected {tensors_per_parameter} per parameter")
    rows = []
    for x, gradient, *accumulators in (operands[first::count] for first in range(count)):
        results = apply_update(x, gradient + norm_coefficient * x, *accumulators)
        rows.append([cast_array(result, x.dtype) for result in results])
    return tuple(result for group in zip(*rows, strict=True) for result in group)


@register_kernel("Adagrad", domain=DOMAIN)
def adagrad(
    rate: np.ndarray,
    update_count: np.ndarray,
    *operands: np.ndarray,
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
) -> Arrays:
    decayed_rate = float(to_scalar("R", rate)) / (1 + int(to_scalar("T", update_count)) * decay_factor)

    def apply_update(x: np.ndarray, gradient: np.ndarray, squares: np.ndarray) -> Arrays:
        squares = squares + gradient * gradient
        return x - decayed_rate * gradient / (np.sqrt(squares) + epsilon), squares

    return _update_parameters(apply_update, operands, 3, norm_coefficient)


@register_kernel("Momentum", domain=DOMAIN)
def momentum(
    rate: np.ndarray,
    update_count: np.ndarray,
    *operands: np.ndarray,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> Arrays:
    is_nesterov = get_option("mode", mode, {"standard": False, "nesterov": True})
    gradient_scale = beta if to_scalar("T", update_count) > 0 else 1

    def apply_update(x: np.ndarray, gradient: np.ndarray, velocity: np.ndarray) -> Arrays:
        velocity = alpha * velocity + gradient_scale * gradient
        direction = gradient + alpha * velocity if is_nesterov else velocity
        return x - to_scalar("R", rate) * direction, velocity

    return _update_parameters(apply_update, operands, 3, norm_coefficient)


@register_kernel("Adam", domain=DOMAIN)
def adam(
    rate: np.ndarray,
    update_count: np.ndarray,
    *operands: np.ndarray,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> Arrays:
    corrected_rate, count = float(to_scalar("R", rate)), int(to_scalar("T", update_count))
    if count > 0:
        corrected_rate *= (1 - beta**count) ** 0.5 / (1 - alpha**count)

    def apply_update(x: np.ndarray, gradient: np.ndarray, mean: np.ndarray, squares: np.ndarray) -> Arrays:
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        updated = x - corrected_rate * mean / (np.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * updated, mean, squares

    return _update_parameters(apply_update, operands, 4, norm_coefficient)
