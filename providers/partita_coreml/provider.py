"""The Core ML provider. It does not import coremltools until a region first runs."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

from partita.errors import InvalidArgument
from partita.ir.graph import Node
from partita.provider import Executable, OpSupport, Provider, Region, Settings, is_lightweight
from partita.utils.locks import defer_fork
from partita.utils.signals import call_uninterrupted
from partita_coreml import tensor_types
from partita_coreml.runtime.framework import COMPUTE_UNITS, Framework


class CoreMLProvider(Provider):
    """Every default session calls `absence`, so the builders are imported lazily."""

    name = "CoreMLExecutionProvider"
    rank = 20
    returns_fresh_outputs = True
    widens_constants = True
    option_defaults = {
        "MLComputeUnits": "ALL",
        "ModelCacheDirectory": "",
        "RequireStaticInputShapes": False,
        # onnxruntime's clients pass these; they have no effect here.
        "ModelFormat": "MLProgram",
        "EnableOnSubgraphs": True,
        "SpecializationStrategy": "Default",
        "ProfileComputePlan": False,
        "AllowLowPrecisionAccumulationOnGPU": False,
    }
    framework: ClassVar[Framework] = Framework()

    def __init__(self, options: Mapping[str, Any] | None = None, settings: Settings | None = None) -> None:
        super().__init__(options, settings)
        if (units := self.options["MLComputeUnits"]) not in COMPUTE_UNITS:
            raise InvalidArgument(f"MLComputeUnits is {units!r}; expected one of {', '.join(COMPUTE_UNITS)}")

    def absence(self) -> str | None:
        return self.framework.get_unavailability_reason()

    def supported_ops(self) -> Iterator[OpSupport]:
        builders, specialization = _import_builders()
        yield from builders.list_supported_ops()
        names = tuple(sorted(dtype.name for dtype in tensor_types.ALL_DTYPES))
        for op_type, since in specialization.HOST_OPERATORS.items():
            yield OpSupport("", op_type, (since, None), names, "folded for each shape")

    def refusal(self, node: Node) -> str | None:
        builders, specialization = _import_builders()
        if self.options["RequireStaticInputShapes"]:
            for value in node.reads:
                if value.shape is None or not all(isinstance(size, int) for size in value.shape):
                    return f"'{value.name}' has no static shape, and RequireStaticInputShapes is on"
        if specialization.is_host_evaluated(node):
            is_typed = all(value.info.is_tensor and value.dtype is not None for value in node.reads)
            return None if is_typed else "an input is not a tensor of a known dtype"
        if (builder := builders.find_builder(node)) is None:
            return f"no op builder for {node.operator} at opset {node.opset}"
        if any(value.is_shape_input for value in node.outputs):
            return "its output is a shape input, so it must be computed on the host"
        return builder.get_refusal(node)

    def island_refusal(self, nodes: Sequence[Node]) -> str | None:
        return "too little work to amortize the overhead of a Core ML call" if is_lightweight(nodes) else None

    def compile(self, region: Region) -> Executable:
        with defer_fork():
            from partita_coreml.runtime.model_cache import ModelCache
            from partita_coreml.runtime.runner import RegionRunner

        cache_directory, units = self.options["ModelCacheDirectory"], self.options["MLComputeUnits"]
        model_cache = ModelCache(self.framework, cache_directory, units)
        return RegionRunner(region, model_cache, self.settings.precision).run


@cache
def _import_builders() -> tuple[Any, Any]:
    """Import `builders` and `specialization`, uninterrupted because operator registration cannot be repeated."""
    with defer_fork():
        specialization = call_uninterrupted(lambda: importlib.import_module("partita_coreml.conversion.specialization"))
        from partita_coreml import builders
    return builders, specialization
