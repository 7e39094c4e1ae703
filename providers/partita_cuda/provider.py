"""The CUDA provider's two tiers: compiled regions, and single calls of CuPy's routines."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from partita.execution.executor import Call, SequentialExecutor
from partita.ir import dtypes
from partita.ir.graph import Node
from partita.provider import Executable, OpSupport, Provider, Region, Settings, is_lightweight
from partita.utils.locks import defer_fork
from partita.utils.properties import cached_property
from partita_compiler.backend.compiled_region import CompiledProgram
from partita_compiler.backend.provider import CompilingProvider
from partita_compiler.ir.kernel_ops import Program
from partita_compiler.ir.tensors import Tensor
from partita_compiler.passes import horizontal_fusion, mixed_precision
from partita_cuda.device import CudaDevice
from partita_cuda.driver import detection


class _CudaTier(Provider):
    name = "CUDAExecutionProvider"
    device_type = CudaDevice
    device: CudaDevice
    option_defaults = {
        "device_id": 0,
        "use_tf32": False,
        "gpu_mem_limit": 0,
        # onnxruntime's clients pass these; they have no effect here.
        "arena_extend_strategy": "",
        "cudnn_conv_algo_search": "",
        "do_copy_in_default_stream": True,
    }

    def __init__(self, options: Mapping[str, Any] | None = None, settings: Settings | None = None) -> None:
        super().__init__(options, settings)
        self.device.memory_limit = min(max(self.options["gpu_mem_limit"], 0), 2**62)

    def absence(self) -> str | None:
        return detection.get_unavailability_reason(self.options["device_id"])


class CompiledTier(_CudaTier, CompilingProvider):
    tier = "compiled"
    rank = 10

    def island_refusal(self, nodes: Sequence[Node]) -> str | None:
        if not is_lightweight(nodes):
            return None
        compute_nodes = [node for node in nodes if not node.is_shape_arithmetic]
        neighbours = [value.producer for node in compute_nodes for value in node.reads]
        neighbours += [consumer for node in compute_nodes for value in node.outputs for consumer in value.consumers]
        if any(node and not RoutineTier().refusal(node) for node in neighbours):
            return None
        return "too little work to amortize the transfers to and from the GPU"

    def run_passes(self, outputs: Sequence[Tensor]) -> None:
        horizontal_fusion.merge_projections(outputs, self._merged_weights)
        reduced_dtypes = {"float16": dtypes.FLOAT16, "bfloat16": dtypes.BFLOAT16}
        mixed_precision.downcast_matmul_operands(outputs, reduced_dtypes.get(self.settings.precision))

    def compile_program(self, program: Program) -> CompiledProgram:
        with defer_fork():
            from partita_cuda.backend import CudaProgram, retry_on_out_of_memory

        with self.device.gpu.select_device(), self._backend.lock:
            return retry_on_out_of_memory(self._backend, lambda: CudaProgram(program, self._backend))

    @cached_property
    def _merged_weights(self) -> dict[Any, Any]:
        return {}

    @cached_property
    def _backend(self) -> Any:
        with defer_fork():
            from partita_cuda.backend import Backend

        return Backend(self.device.gpu, self.options["use_tf32"])


class RoutineTier(_CudaTier):
    """Runs TopK, CumSum and DFT on CuPy, if their input is computed on the GPU."""

    tier = "routines"
    rank = 11

    def supported_ops(self) -> Iterator[OpSupport]:
        with defer_fork():
            from partita_cuda.routines import ROUTINES

        for entry, *_ in ROUTINES:
            names = tuple(dtype.name for dtype in entry.traits.dtypes)
            limits = "constant parameters, and an input that is computed on the GPU"
            yield OpSupport(entry.domain, entry.op_type, (entry.since, None), names, limits)

    def refusal(self, node: Node) -> str | None:
        with defer_fork():
            from partita_cuda.routines import ROUTINES

        if (entry := ROUTINES.find_entry(node)) is None:
            return f"no CuPy routine for {node.operator}"
        data, *parameters = node.reads
        if data.dtype not in entry.traits.dtypes:
            return f"dtype {dtypes.get_name(data.dtype)} is not supported"
        if any(value.constant is None for value in parameters):
            return "its parameters are not constants"
        producer = data.producer
        if producer is None or (CompiledTier().refusal(producer) and ROUTINES.find_entry(producer) is None):
            return "its input is on the host, so no transfer is avoided"
        return entry.get_signature_mismatch(node, leading=1)

    def compile(self, region: Region) -> Executable:
        with defer_fork():
            from partita_cuda.routines import bind_routine

        calls = [
            Call(bind_routine(node, self.device, region.reference), node.reads[:1], node.outputs)
            for node in region.nodes
        ]
        return SequentialExecutor(region.inputs, calls, region.outputs, {}).run
