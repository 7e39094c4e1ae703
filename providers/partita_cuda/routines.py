"""Operators implemented by CuPy functions. `xp` is CuPy; inputs after the first are NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Node
from partita.ir.value_info import get_scalar
from partita.operators.geometry.shape_ops import normalize_axis
from partita.operators.registry import OperatorTable
from partita.provider import Declined, Executable, ReferenceProvider
from partita.utils.signals import reraise_signal_exception
from partita_cuda.device import CudaDevice, create_out_of_memory_error


@dataclass(frozen=True)
class RoutineTraits:
    dtypes: tuple[np.dtype, ...]  # Supported for the first input.


ROUTINES = OperatorTable(RoutineTraits)
_FLOAT_DTYPES = (dtypes.FLOAT32, dtypes.FLOAT64)
_NUMERIC_DTYPES = (*_FLOAT_DTYPES, dtypes.INT32, dtypes.INT64)


def bind_routine(node: Node, device: CudaDevice, reference: ReferenceProvider) -> Executable:
    entry = ROUTINES.find_entry(node)
    assert entry is not None
    parameters = [value and value.constant for value in node.inputs[1:]]

    def call_routine(inputs: Sequence[Any]) -> Sequence[Any]:
        gpu, [x] = device.gpu, inputs
        x = device.upload(x) if type(x) is np.ndarray else x
        try:
            with gpu.select_device():
                results = entry.function(gpu.array_module, x, *parameters, **node.attributes)
                results = [gpu.import_array(result) for result in results[: len(node.outputs)]]
                gpu.synchronize_stream()
        except MemoryError as error:
            reraise_signal_exception(error)
            raise create_out_of_memory_error(error) from None
        except ValueError as error:
            reraise_signal_exception(error)
            reference.evaluate_node(node, [device.download(x), *parameters])  # Its error names the node.
            raise Declined(str(error), [node]) from None
        return results

    return call_routine


@ROUTINES.register("CumSum", dtypes=_NUMERIC_DTYPES)
def cum_sum(xp: Any, x: Any, axis: Any, *, exclusive: int, reverse: int) -> list[Any]:
    axis = normalize_axis(get_scalar(axis), x.ndim)
    view = x.swapaxes(axis, 0)[:: -1 if reverse else 1]
    sums = xp.zeros(view.shape, x.dtype)
    sums[exclusive:] = xp.cumsum(view[: len(view) - exclusive], axis=0, dtype=x.dtype)
    return [sums[:: -1 if reverse else 1].swapaxes(axis, 0)]


@ROUTINES.register("TopK", dtypes=_NUMERIC_DTYPES)
def top_k(xp: Any, x: Any, k: Any, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Any]:
    axis, count = normalize_axis(axis, x.ndim), int(get_scalar(k))
    size = x.shape[axis]
    if not 0 <= count <= size:
        raise ValueError(f"k is {count}; expected a value in [0, {size}]")
    view = x.swapaxes(axis, -1)
    # The sort is stable, so reversing its input and its output orders equal values by ascending index.
    order = (
        size - 1 - xp.argsort(view[..., ::-1], kind="stable")[..., ::-1] if largest else xp.argsort(view, kind="stable")
    )
    indices = order[..., :count].swapaxes(axis, -1).astype(dtypes.INT64)
    return [xp.take_along_axis(x, indices, axis), indices]


@ROUTINES.register("DFT", since=17, dtypes=_FLOAT_DTYPES)
def dft(xp: Any, x: Any, dft_length: Any = None, axis: Any = -2, *, inverse: int, onesided: int) -> list[Any]:
    axis = normalize_axis(get_scalar(axis), x.ndim)
    if axis == x.ndim - 1 or x.shape[-1] not in (1, 2) or (onesided and (inverse or x.shape[-1] == 2)):
        raise ValueError(
            f"x has shape {x.shape}, with {axis=}, {inverse=} and {onesided=}; the GPU needs a last dimension of "
            "1 or 2 that is not the axis, and a forward transform of a real signal for onesided"
        )
    signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
    transform = xp.fft.ifft if inverse else xp.fft.rfft if onesided else xp.fft.fft
    spectrum = transform(signal, None if dft_length is None else int(get_scalar(dft_length)), axis)
    return [xp.stack([spectrum.real, spectrum.imag], -1).astype(x.dtype)]
