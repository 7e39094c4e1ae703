"""`IOBinding`: inputs and outputs that are bound before a run, so that they can stay on a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.api.ort_value import OrtValue, find_device
from partita.errors import InvalidArgument
from partita.provider import Device


class IOBinding:
    def __init__(self, session: Any) -> None:
        self._devices: Sequence[Device] = session.devices
        self.inputs: dict[str, Any] = {}
        # For each output, the device on which to allocate it, or the existing value to overwrite.
        self.output_targets: dict[str, Device | OrtValue] = {}
        self.results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Read the input from row-major memory, which the caller keeps alive."""
        device = find_device(device_type, device_id, self._devices)
        self.inputs[name] = OrtValue.from_address(device, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Store the output at `buffer_ptr` or, without one, in new memory on the device."""
        device = find_device(device_type, device_id, self._devices)
        if buffer_ptr is None:
            self.output_targets[name] = device
        elif element_type is None or shape is None:
            raise InvalidArgument(
                f"output '{name}' needs element_type and shape with buffer_ptr; got {element_type=} and {shape=}"
            )
        else:
            self.output_targets[name] = OrtValue.from_address(device, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.output_targets[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        if self.results is None:
            raise InvalidArgument("the binding has no outputs yet; call run_with_iobinding first")
        return list(self.results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [
            value.device.download(value.buffer) if value.is_tensor() else value.buffer for value in self.get_outputs()
        ]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.output_targets.clear()
        self.results = None

    def synchronize_inputs(self) -> None:
        for device in self._devices:
            device.synchronize()

    synchronize_outputs = synchronize_inputs
