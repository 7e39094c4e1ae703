"""The contract between the runtime and an execution provider."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from partita.errors import InvalidArgument, PartitaError
from partita.execution.profiler import Profiler
from partita.ir.graph import Graph, Node, Value
from partita.operators.registry import OperatorEntry
from partita.utils import logs
from partita.utils.signals import reraise_signal_exception

# Takes a region's inputs and returns its outputs, all on the provider's device, except that an input with
# `is_shape_input` is passed as a NumPy array. It never writes to an input.
Executable = Callable[[Sequence[Any]], Sequence[Any]]


class Declined(PartitaError):
    """Raised from `compile` or an executable to reassign nodes to another provider.

    `nodes` defaults to the whole region. `is_failure` marks a malfunction, which causes a warning, as opposed to a
    limitation of the provider.
    """

    def __init__(self, reason: str, nodes: Sequence[Node] = (), is_failure: bool = False) -> None:
        super().__init__(reason)
        self.nodes, self.is_failure = nodes, is_failure


class Device:
    """The memory in which a provider stores values. This base class represents host memory."""

    kind: ClassVar[str] = "cpu"

    def __init__(self, index: int = 0) -> None:
        self.index = index

    def upload(self, array: np.ndarray) -> Any:
        """Return a buffer, with `dtype` and `shape` attributes, that holds the elements of `array`."""
        return array

    def download(self, buffer: Any) -> np.ndarray:
        """Return a new array with the elements of `buffer`."""
        return np.array(buffer)

    def copy(self, buffer: Any) -> Any:
        """Return a copy of `buffer`. Override this to avoid the round trip through the host."""
        return self.upload(self.download(buffer))

    def adopt(self, foreign: object) -> Any | None:
        """Wrap a caller's array as a buffer if it is already on this device, or else return None."""
        return None

    def address(self, buffer: Any) -> int:
        """Return the address of the buffer's first element."""
        self._require_host()
        return buffer.ctypes.data

    def view(self, address: int, shape: Sequence[int], dtype: np.dtype) -> Any:
        """Return a row-major buffer over memory that the caller owns."""
        self._require_host()
        memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
        return np.ndarray(shape, dtype, memoryview(memory))

    def _require_host(self) -> None:
        if self.kind != HOST.kind:
            raise InvalidArgument(f"device '{self.kind}' does not expose memory addresses")

    def synchronize(self) -> None:
        """Wait until all queued work has completed."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and (self.kind, self.index) == (other.kind, other.index)

    def __hash__(self) -> int:
        return hash((self.kind, self.index))


HOST = Device()


@dataclass(frozen=True)
class Settings:
    """The session options that concern providers."""

    threads: int = 0  # 0: as many as the process may use.
    precision: str = "float32"
    # The runtime times regions and transfers. A provider may add events for the kernels in its regions.
    profiler: Profiler | None = None
    log_severity: int = logs.WARNING
    is_deterministic: bool = False  # Results must not depend on the inputs of earlier runs.

    @property
    def warns(self) -> bool:
        return self.log_severity <= logs.WARNING


@dataclass(frozen=True)
class OpSupport:
    """One row of a provider's support table."""

    domain: str
    op_type: str
    opsets: tuple[int, int | None]  # First and last; None if still current.
    dtypes: tuple[str, ...]
    limits: str = ""
    provider: str = ""
    tier: str | None = None


# Takes an unvalidated tuple that starts with a region's inputs. Returns newly allocated results, or None.
FastCall = Callable[[tuple[Any, ...]], list[Any] | None]


def decline_fast_call(inputs: tuple[Any, ...]) -> None:
    return None


@dataclass(eq=False)
class Region:
    """Nodes that one provider runs in one call."""

    nodes: list[Node]  # In topological order.
    inputs: list[Value]  # Excludes constants: read those from `Value.constant`.
    outputs: list[Value]
    provider: "Provider"
    reference: "ReferenceProvider"
    # For each subgraph of the nodes, a partitioned executable on the host. It takes the subgraph's inputs followed by
    # its captures. Empty for a provider that inlines bodies.
    bodies: dict[Graph, Executable] = field(default_factory=dict)
    # A host provider may install a fast path here, for arrays with exactly the dtypes and shapes of an earlier run. The
    # session then skips its own input validation.
    fast_call: FastCall = field(default_factory=lambda: decline_fast_call, init=False)

    @property
    def own_nodes(self) -> list[Node]:
        """All nodes that the provider runs, including those of the subgraphs that it inlines."""
        if not self.provider.inlines_bodies:
            return self.nodes
        return [inner for node in self.nodes for inner in node.walk_nodes()]

    @property
    def separate_bodies(self) -> list[Graph]:
        """The subgraphs that have regions of their own."""
        if self.provider.inlines_bodies:
            return []
        return [body for node in self.nodes for body in node.subgraphs.values()]


_COMPUTE_INTENSIVE_OPS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "MatMulInteger", "ConvInteger"}
_MAX_LIGHTWEIGHT_NODES = 8


def is_lightweight(nodes: Sequence[Node]) -> bool:
    """Return whether `nodes` are too few and too cheap to amortize a transfer. It is meant for `island_refusal`."""
    op_types = [node.op_type for node in nodes if not node.is_shape_arithmetic]
    return len(op_types) <= _MAX_LIGHTWEIGHT_NODES and _COMPUTE_INTENSIVE_OPS.isdisjoint(op_types)


class Provider(ABC):
    """Decides which nodes it supports, and compiles regions.

    The constructor, `refusal` and `supported_ops` must require no hardware and no vendor package. Providers with the
    same `name` are tiers, which are queried in order of `rank`.
    """

    name: ClassVar[str]
    tier: ClassVar[str | None] = None
    rank: ClassVar[int] = 50  # A lower rank has higher default priority.
    device_type: ClassVar[type[Device]] = Device
    option_defaults: ClassVar[Mapping[str, Any]] = {}
    returns_fresh_outputs: ClassVar[bool] = False  # They alias no input, constant or each other.
    # The provider runs the nodes of subgraphs itself, so it receives a node only if it supports all of those.
    inlines_bodies: ClassVar[bool] = False
    # The provider accepts nodes with `has_half_constants`. Other providers receive float32 copies of the constants.
    widens_constants: ClassVar[bool] = False
    runs_custom_ops: ClassVar[bool] = False  # True only for the runtime's `CustomTier`.

    def __init__(self, options: Mapping[str, Any] | None = None, settings: Settings | None = None) -> None:
        parsed = {key: self._parse_option(key, value) for key, value in (options or {}).items()}
        self.options = {**self.option_defaults, **parsed}
        self.settings = settings or Settings()
        self.device = self.device_type(self.options.get("device_id", 0))

    def _parse_option(self, key: str, value: Any) -> Any:
        """Convert an option's value, which is often a string, to the type of its default."""
        if key not in self.option_defaults:
            known = ", ".join(self.option_defaults) or "none"
            raise InvalidArgument(f"{self.name} has no option {key!r}; its options: {known}")
        option_type = type(self.option_defaults[key])
        try:
            if option_type is bool:
                return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
            return option_type(value)
        except (KeyError, TypeError, ValueError) as error:
            reraise_signal_exception(error)
            message = f"option {key!r} of {self.name} is {value!r}; expected {option_type.__name__}"
            raise InvalidArgument(message) from None

    @property
    def label(self) -> str:
        return f"{self.name}.{self.tier}" if self.tier else self.name

    def absence(self) -> str | None:
        """Return why this provider is unavailable and how to fix that, or None if it is available."""
        return None

    @abstractmethod
    def supported_ops(self) -> Iterable[OpSupport]: ...

    @abstractmethod
    def refusal(self, node: Node) -> str | None:
        """Return why the provider does not support `node`, or None if it does."""

    def island_refusal(self, nodes: Sequence[Node]) -> str | None:
        """Return why `nodes`, surrounded by other providers' nodes, do not justify a region, or None if they do."""
        return None

    def needs_own_region(self, node: Node) -> bool:
        """Return whether a supported node must be the only node of its region."""
        return False

    @abstractmethod
    def compile(self, region: Region) -> Executable: ...


class ReferenceProvider(Provider):
    """The provider that defines correct results. It folds constants, and is the last fallback."""

    widens_constants = True

    @abstractmethod
    def evaluate_node(self, node: Node, inputs: Sequence[Any]) -> list[Any]:
        """Run one node that has no subgraph. Raise `NodeFailed` on failure."""

    @abstractmethod
    def find_kernel(self, node: Node) -> OperatorEntry | None:
        """Return the node's kernel, whose signature substitutes for the schema of an operator that has none."""
