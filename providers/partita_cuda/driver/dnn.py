"""Convolution on cuDNN's frontend."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import cudnn
import cupy

from partita.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from partita_cuda.gpu import ConvolutionProblem

_DATA_TYPES = {FLOAT32: cudnn.data_type.FLOAT, FLOAT16: cudnn.data_type.HALF, BFLOAT16: cudnn.data_type.BFLOAT16}


def _compute_channels_last_strides(shape: Sequence[int]) -> list[int]:
    _, channels, *spatial = shape
    strides = [channels * math.prod(spatial[axis:]) for axis in range(len(spatial) + 1)]
    return [strides[0], 1, *strides[1:]]


class Convolution:
    """Uses the first engine from cuDNN's heuristics. Raises cudnnGraphNotSupportedError if there is none."""

    def __init__(self, handle: Any, problem: ConvolutionProblem, workspace: Any, workspace_size: int) -> None:
        self._handle, self._workspace = handle, workspace
        io_type, float32 = _DATA_TYPES[problem.dtype], _DATA_TYPES[FLOAT32]
        graph = cudnn.pygraph(
            io_data_type=io_type, intermediate_data_type=float32, compute_data_type=float32, handle=handle
        )
        x, w = (
            graph.tensor(dim=list(shape), stride=_compute_channels_last_strides(shape), data_type=io_type)
            for shape in (problem.input_shape, problem.filter_shape)
        )
        y = graph.conv_fprop(
            image=x,
            weight=w,
            pre_padding=list(problem.pad_begin),
            post_padding=list(problem.pad_end),
            stride=list(problem.strides),
            dilation=list(problem.dilations),
        )
        y.set_output(True).set_data_type(float32)
        y.set_dim(list(problem.output_shape)).set_stride(_compute_channels_last_strides(problem.output_shape))
        self._graph_and_tensors = [graph, x, w, y]
        # The bindings print leak warnings for objects that are alive at interpreter exit.
        weakref.finalize(self, self._graph_and_tensors.clear)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        notes = cudnn.numerical_note
        excluded = [notes.NONDETERMINISTIC, notes.REDUCED_PRECISION_REDUCTION]
        excluded += [notes.WINOGRAD, notes.FFT]  # They mix in inputs from outside the window.
        if problem.dtype == FLOAT32 and not problem.allows_tf32:
            excluded += [notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS]
        graph.deselect_numeric_notes(excluded)
        graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
        graph.deselect_workspace_greater_than(workspace_size)
        graph.check_support()
        graph.build_plans()

    def __call__(self, addresses: Sequence[int]) -> None:
        cudnn.set_stream(self._handle, cupy.cuda.get_current_stream().ptr)
        graph, *tensors = self._graph_and_tensors
        operands = dict(zip(tensors, addresses, strict=True))
        graph.execute(operands, self._workspace.ptr, handle=self._handle)
