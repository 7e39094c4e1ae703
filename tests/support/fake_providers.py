"""Fake providers. They compute with the reference kernels, so only the runtime is under test."""

import numpy as np

from partita.provider import Device, OpSupport, Provider


class FakeBuffer:
    """Device memory: NumPy cannot compute with it, so a missing transfer is an error."""

    def __init__(self, array, device):
        self.array, self.device = array, device
        self.dtype, self.shape = array.dtype, array.shape

    def __setitem__(self, index, other):
        self.array[index] = other.array


class FakeDevice(Device):
    kind = "fake"
    transfers: list  # Holds (direction, source, copy). `make_fake_provider` gives each device type its own.

    def upload(self, array):
        assert isinstance(array, np.ndarray)
        self.transfers.append(("up", array, FakeBuffer(array.copy(), self)))
        return self.transfers[-1][2]

    def download(self, buffer):
        assert buffer.device == self
        self.transfers.append(("down", buffer, buffer.array.copy()))
        return self.transfers[-1][2]

    def copy(self, buffer):
        return FakeBuffer(buffer.array.copy(), self)

    def adopt(self, foreign):
        return foreign if isinstance(foreign, FakeBuffer) and foreign.device == self else None


class FakeProvider(Provider):
    supported_paths = None  # Node paths; None for all.
    compiled_regions: list  # The regions passed to `compile`.
    option_defaults = {"device_id": 0, "eager": False}

    def supported_ops(self):
        return [OpSupport("", "Neg", (1, None), ("float32",))]

    def refusal(self, node):
        if node.subgraphs:
            return "no control flow"
        return None if self.supported_paths is None or node.path in self.supported_paths else "not on its list"

    def on_compile(self, region):
        """Do nothing; a test overrides this hook to raise at compile time."""

    def on_run(self, region, arrays):
        """Do nothing; a test overrides this hook to raise at run time."""

    def compile(self, region):
        self.on_compile(region)
        self.compiled_regions.append(region)
        has_memory = isinstance(self.device, FakeDevice)

        def unwrap_buffer(value, buffer):
            if has_memory and not value.is_shape_input:
                assert buffer.device == self.device
                return buffer.array
            assert isinstance(buffer, np.ndarray)
            return buffer

        def run(inputs):
            arrays = {v: unwrap_buffer(v, buffer) for v, buffer in zip(region.inputs, inputs, strict=True)}
            self.on_run(region, list(arrays.values()))
            for node in region.nodes:
                operands = [value and arrays.get(value, value.constant) for value in node.inputs]
                results = region.reference.evaluate_node(node, operands)
                arrays.update(zip(node.outputs, results, strict=True))
            results = [arrays[value] for value in region.outputs]
            return [FakeBuffer(array, self.device) for array in results] if has_memory else results

        return run


class ControlFlowProvider(Provider):
    """Supports only If and counted Loop nodes, and runs their bodies through `Region.bodies`."""

    name = "ControlFlow"

    def supported_ops(self):
        return []

    def refusal(self, node):
        return None if node.operator in ("If", "Loop") else "only control flow"

    def compile(self, region):
        def run(inputs):
            arrays = dict(zip(region.inputs, inputs, strict=True))

            def call(body, *operands):
                return region.bodies[body]([*operands, *(arrays[v] for v in body.captures)])

            for node in region.nodes:
                first, *rest = (v and arrays.get(v, v.constant) for v in node.inputs)
                if node.operator == "If":
                    results = call(node.subgraphs["then_branch" if first else "else_branch"])
                else:
                    body, results = node.subgraphs["body"], rest[1:]
                    for trip in range(first):
                        results = call(body, np.array(trip), np.array(True), *results)[1:]
                arrays.update(zip(node.outputs, results, strict=True))
            return [arrays[value] for value in region.outputs]

        return run


def make_fake_provider(name="Fake", supported_paths=None, memory=False, **overrides):
    """Create a provider class. With `memory` it has a device, whose kind is `name` in lower case."""
    members = {"name": name, "supported_paths": supported_paths, "compiled_regions": [], "transfers": [], **overrides}
    if memory:
        device = {"kind": name.lower(), "transfers": members["transfers"]}
        members["device_type"] = type(f"{name}Device", (FakeDevice,), device)
    return type(name, (FakeProvider,), members)


def get_transfer_directions(provider):
    return [direction for direction, _, _ in provider.transfers]
