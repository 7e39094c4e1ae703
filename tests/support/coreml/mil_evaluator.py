"""Evaluate a saved Core ML package with coremltools' own value inference.

Fallback kernels replace value inference where it is missing or incorrect. They follow MIL's documentation and share no
code with Partita's kernels.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from partita_coreml.lazy_import import import_coremltools


def _extract_windows(x, kernel_sizes, strides, pad_type, pad, fill, dilations=None):
    """Return a view with axes [batch, channel, *output, *kernel]."""
    assert pad_type in ("custom", "valid")
    widths = np.reshape(pad, (-1, 2)) if pad_type == "custom" else [(0, 0)] * len(kernel_sizes)
    x = np.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill)
    dilations = [1] * len(kernel_sizes) if dilations is None else dilations
    effective_sizes = [(size - 1) * step + 1 for size, step in zip(kernel_sizes, dilations, strict=True)]
    view = sliding_window_view(x, effective_sizes, tuple(range(2, x.ndim)))
    return view[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]


def _conv(x, weight, strides, pad_type, pad, dilations, groups, bias=None):
    rank = x.ndim - 2
    view = _extract_windows(x, weight.shape[2:], strides, pad_type, pad, 0, dilations)
    summed = [1, *range(2 + rank, 2 + 2 * rank)], range(1, 2 + rank)
    pairs = zip(np.split(view, groups, 1), np.split(weight, groups), strict=True)
    result = np.concatenate([np.tensordot(part, kernel, summed) for part, kernel in pairs], -1)
    return np.moveaxis(result if bias is None else result + bias, -1, 1)


def _conv_transpose(x, weight, strides, pad_type, dilations, groups, pad=None):
    assert pad_type == "valid"
    upsampled = np.zeros((*x.shape[:2], *((np.array(x.shape[2:]) - 1) * strides + 1)), x.dtype)
    upsampled[:, :, *(slice(None, None, step) for step in strides)] = x
    kernels = np.concatenate([part.swapaxes(0, 1) for part in np.split(weight, groups)])
    kernels = np.flip(kernels, tuple(range(2, x.ndim)))
    widths = np.repeat((np.array(weight.shape[2:]) - 1) * dilations, 2)
    return _conv(upsampled, kernels, [1] * len(strides), "custom", widths, dilations, groups)


def _max_pool(x, kernel_sizes, strides, pad_type, pad, ceil_mode):
    assert not ceil_mode
    view = _extract_windows(x, kernel_sizes, strides, pad_type, pad, -np.inf)
    return view.max(tuple(range(x.ndim, view.ndim)))


def _avg_pool(x, kernel_sizes, strides, pad_type, pad, ceil_mode, exclude_padding_from_average):
    assert not ceil_mode

    def sum_windows(values, fill):
        view = _extract_windows(values, kernel_sizes, strides, pad_type, pad, fill)
        return view.sum(tuple(range(x.ndim, view.ndim)))

    return sum_windows(x, 0) / sum_windows(np.ones_like(x), not exclude_padding_from_average)


def _cumsum(x, axis, exclusive, reverse):
    x = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    x = np.concatenate([np.zeros_like(x[:1]), x[:-1]]) if exclusive else x
    return np.moveaxis(x.cumsum(0)[:: -1 if reverse else 1], 0, axis)


_FALLBACK_KERNELS = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


class PackageEvaluator:
    def __init__(self, path):
        ct = import_coremltools()
        from coremltools.converters.mil.frontend.milproto.load import load

        model = ct.models.MLModel(str(path), skip_model_load=True)
        self.spec = model.get_spec()
        program = load(self.spec, self.spec.specificationVersion, model.weights_dir)
        self.main = program.functions["main"]
        self.operations = [op for op in self.main.operations if op.op_type != "const"]
        self.op_types = [op.op_type for op in self.operations]

    def predict(self, feeds):
        """Evaluate the program, validating `feeds` as strictly as Core ML does."""
        from coremltools.converters.mil.mil import types

        assert feeds.keys() == self.main.inputs.keys()
        values = {}
        for name, variable in self.main.inputs.items():
            array = values[variable] = feeds[name]
            assert array.dtype in (np.float32, np.int32)
            assert array.dtype == types.nptype_from_builtin(variable.dtype)
            assert array.shape == variable.shape and 1 <= array.ndim <= 5 and array.size
            assert array.flags.writeable and array.flags.c_contiguous

        def get_value(item):
            if isinstance(item, list | tuple):
                return [get_value(part) for part in item]
            value = values.get(item, item.val)
            return bool(value) if isinstance(value, np.bool_) else value

        for op in self.operations:
            with np.errstate(all="ignore"):
                results = self._evaluate_operation(op, {key: get_value(item) for key, item in op.inputs.items()})
            for variable, result in zip(op.outputs, results, strict=True):
                assert result is not None, f"{op.op_type} has no value inference"
                array = np.asarray(result, types.nptype_from_builtin(variable.dtype))
                assert array.shape == variable.shape and array.size, op.op_type
                values[variable] = array
        return {variable.name: get_value(variable) for variable in self.main.outputs}

    def _evaluate_operation(self, op, arguments):
        from coremltools.converters.mil.mil import Builder, Function

        from partita_coreml.conversion.package import _BUILDER_LOCK

        if op.op_type.startswith("gather"):
            assert np.min(arguments["indices"]) >= 0
        if op.op_type in _FALLBACK_KERNELS:
            return [_FALLBACK_KERNELS[op.op_type](**arguments)]
        if op.op_type == "cumsum" and arguments["exclusive"]:
            return [_cumsum(**arguments)]
        with _BUILDER_LOCK, Function({}, opset_version=self.main.opset_version):
            results = getattr(Builder, op.op_type)(**arguments)
        return [item.val for item in (results if isinstance(results, list | tuple) else [results])]
