"""Options of a session."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from os import PathLike
from typing import TYPE_CHECKING, Any

from partita.errors import InvalidArgument
from partita.execution.profiler import Profiler
from partita.provider import Settings
from partita.provider_registry import ProviderSpec, get_reference_type
from partita.utils import logs
from partita.utils.locks import defer_fork

if TYPE_CHECKING:
    from partita.custom_ops.library import CustomOpLibrary

PRECISIONS = ("float32", "bfloat16", "float16")


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def get_config_entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidArgument(f"the options have no config entry {key!r}; entries: {list(entries)}")
    return entries[key]


@dataclass(slots=True)
class SessionOptions:
    # In priority order. None: every available provider.
    providers: Sequence[ProviderSpec] | None = None
    # If False, an unavailable listed provider, or a node that no listed provider supports, is an error.
    allow_fallback: bool = True
    # A narrower type permits providers to use it for matrix multiplications where that is faster.
    precision: str = "float32"
    # 0: as many as the process may use.
    intra_op_num_threads: int = 0
    # Record events until `end_profiling`, whose file name starts with `profile_file_prefix`.
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    # Functions and classes marked with `custom_op`.
    custom_ops: tuple[Any, ...] = ()
    # -1: the process's default. Up to 1, placement is logged; from 3, fallback warnings are suppressed.
    log_severity_level: int = -1
    logid: str = ""
    # Where to save the model as it was loaded. Partita's optimised form is not an ONNX graph.
    optimized_model_filepath: str | PathLike[str] = ""
    # The methods below replace these two mappings instead of mutating them, because a session's copy shares them.
    free_dimensions: Mapping[tuple[str, str], int] = field(default_factory=dict)
    config_entries: Mapping[str, str] = field(default_factory=dict)
    # Select algorithms independently of earlier inputs, so that equal inputs produce bitwise equal results.
    use_deterministic_compute: bool = False

    # onnxruntime's tuning hints. They are stored, and have no effect.
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_verbosity_level: int = 0
    use_per_session_threads: bool = True

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        self._override_dimension("dim_param", dim_name, dim_value)

    def add_free_dimension_override_by_denotation(self, dim_name: str, dim_value: int) -> None:
        self._override_dimension("denotation", dim_name, dim_value)

    def _override_dimension(self, kind: str, name: str, size: int) -> None:
        if not (isinstance(name, str) and name and hasattr(size, "__index__") and size >= 0):
            raise InvalidArgument(f"got dim_name={name!r} and dim_value={size!r}; expected a name and an integer >= 0")
        self.free_dimensions = {**self.free_dimensions, (kind, name): int(size)}

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.config_entries = {**self.config_entries, key: value}
        if key == "session.disable_cpu_ep_fallback":
            self.allow_fallback = str(value) != "1"

    def get_session_config_entry(self, key: str) -> str:
        return get_config_entry(self.config_entries, key)

    def register_custom_op(self, *operators: Any) -> None:
        previous_ops = self.custom_ops
        self.custom_ops = (*previous_ops, *operators)
        try:
            self.create_custom_op_library()
        except InvalidArgument:
            self.custom_ops = previous_ops
            raise

    def register_custom_ops_library(self, path: str | PathLike[str]) -> None:
        """Run a Python file, and register the operators that it defines or imports."""
        with defer_fork():
            from partita.custom_ops.definition import load_custom_ops

        self.register_custom_op(*load_custom_ops(path))

    def create_custom_op_library(self) -> "CustomOpLibrary | None":
        """Create a library. Each session needs its own, because it holds the operators' state."""
        if not self.custom_ops:
            return None
        with defer_fork():
            from partita.custom_ops.library import CustomOpLibrary

        return CustomOpLibrary(self.custom_ops, get_reference_type().name)

    def create_settings(self) -> Settings:
        if self.precision not in PRECISIONS:
            raise InvalidArgument(f"precision is {self.precision!r}; expected one of {PRECISIONS}")
        thread_count = self.intra_op_num_threads
        if not hasattr(thread_count, "__index__") or thread_count < 0:
            raise InvalidArgument(f"intra_op_num_threads is {thread_count!r}; expected an integer >= 0")
        profiler = Profiler() if self.enable_profiling else None
        severity = logs.resolve_severity(self.log_severity_level)
        is_deterministic = bool(self.use_deterministic_compute)
        return Settings(int(thread_count), self.precision, profiler, severity, is_deterministic)
