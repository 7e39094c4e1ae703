"""Partita's implementation of the `onnx.backend` interface. The module itself is the backend.

Keyword arguments of `prepare`, `run_model` and `run_node` are passed to `InferenceSession`.
"""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import helper
from onnx.backend import base

from partita.errors import InvalidArgument
from partita.ir import dtypes
from partita.loading.files import ModelSource
from partita.provider_registry import get_available_providers
from partita.session import InferenceSession
from partita.utils.masked_arrays import to_unmasked_array

_PROVIDER_BY_DEVICE = {"CPU": "CPUExecutionProvider", "CUDA": "CUDAExecutionProvider"}


class PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._input_names = [arg.name for arg in session.get_inputs()]

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model. `inputs` is a dict by name, a list in the model's order, or the array of the only input."""
        if not isinstance(inputs, Mapping):
            inputs = _bind_inputs(self._input_names, inputs if isinstance(inputs, list | tuple) else [inputs])
        return tuple(self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _PROVIDER_BY_DEVICE.get(device.partition(":")[0]) in get_available_providers()

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Load the model. `device` is "CPU", "CUDA" or "CUDA:1"; a `providers` keyword overrides it."""
        device_type, _, index = device.partition(":")
        if device_type not in _PROVIDER_BY_DEVICE:
            raise InvalidArgument(f"device is {device!r}; expected one of {list(_PROVIDER_BY_DEVICE)}")
        options = {"device_id": index} if index and device_type != "CPU" else {}
        kwargs.setdefault("providers", [(_PROVIDER_BY_DEVICE[device_type], options)])
        return PreparedModel(InferenceSession(model, **kwargs))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node on tensors, at the keyword `opset_version` or else the newest opset."""
        named_inputs = _bind_inputs(list(filter(None, node.input)), list(inputs))
        feeds = {name: to_unmasked_array(x, f"input '{name}'") for name, x in named_inputs.items()}
        input_infos = [
            helper.make_tensor_value_info(name, dtypes.to_onnx(x.dtype), x.shape) for name, x in feeds.items()
        ]
        output_infos = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, input_infos, output_infos),
            opset_imports=[helper.make_opsetid(node.domain, opset)],
        )
        return cls.prepare(model, device, **kwargs).run(feeds)


def _bind_inputs(names: list[str], values: Any) -> dict[str, Any]:
    if len(values) != len(names):
        raise InvalidArgument(f"inputs has {len(values)} values; expected {len(names)}, for {names}")
    return dict(zip(names, values, strict=True))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
