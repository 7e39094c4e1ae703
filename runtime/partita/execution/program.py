"""Combine regions into one executable, transferring each value to a device at most once."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from partita.execution.executor import Call, make_executable
from partita.execution.profiler import Activity, Profiler
from partita.ir.graph import Graph, Value
from partita.provider import HOST, Device, Executable, Region


class ProgramBuilder:
    """Builds the calls of a `SequentialExecutor`, in which a slot is a (value, device) pair."""

    def __init__(self, inputs: Sequence[Value], input_devices: Sequence[Device], profiler: Profiler | None) -> None:
        self._profiler = profiler
        self._inputs = list(zip(inputs, input_devices, strict=True))
        self._source_devices: dict[Value, Device] = dict(self._inputs)
        self._available_slots = set(self._inputs)
        self._constants: dict[Hashable, Any] = {}
        self._calls: list[Call] = []

    def _fetch_value(self, value: Value, device: Device) -> tuple[Value, Device]:
        slot = value, device
        if slot not in self._available_slots:
            if device != HOST:
                self._add_transfer(device.upload, self._fetch_value(value, HOST), slot)
            elif value.constant is not None:
                self._constants[slot] = value.constant
            else:
                source_device = self._source_devices[value]
                self._add_transfer(source_device.download, (value, source_device), slot)
            self._available_slots.add(slot)
        return slot

    def _add_transfer(
        self, transfer: Callable[[Any], Any], source: tuple[Value, Device], target: tuple[Value, Device]
    ) -> None:
        call: Executable = lambda values: [transfer(values[0])]  # noqa: E731
        if self._profiler:
            activity = Activity("Transfer", f"{source[0].name}: {source[1].kind} to {target[1].kind}")
            call = self._profiler.wrap_timer(call, activity, target[1].synchronize)
        self._calls.append(Call(call, [source], [target]))

    def add_region(self, region: Region, executable: Executable) -> None:
        device = region.provider.device
        reads = [self._fetch_value(value, HOST if value.is_shape_input else device) for value in region.inputs]
        writes = [(value, device) for value in region.outputs]
        self._source_devices.update(writes)
        self._available_slots.update(writes)
        if self._profiler:
            provider = region.provider
            activity = Activity("Region", f"{provider.label} region", provider.name, provider.tier)
            activity = self._profiler.attach_nodes(activity, region.nodes)
            executable = self._profiler.wrap_timer(executable, activity, device.synchronize)
        self._calls.append(Call(executable, reads, writes))

    def build_executable(self, graph: Graph, output_devices: Sequence[Device]) -> Executable:
        outputs = list(map(self._fetch_value, graph.outputs, output_devices))
        return make_executable(self._inputs, self._calls, outputs, self._constants)
