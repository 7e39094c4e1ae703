"""The candidate kernels of each kernel op, and the selection among them by size."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from partita.ir.dims import Symbol
from partita_compiler.backend.attention import collapse_batch_axes
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.kernel_ops import AttentionOp
from partita_compiler.ir.scalars import Read
from partita_compiler.ir.tensors import get_extent
from partita_cuda.codegen.writer import DimEvaluator, Kernel
from partita_cuda.gpu import LibraryRoutine
from partita_cuda.kernels.attention import FewQueriesKernel, TiledAttentionKernel

_MAX_UNTILED_SCORES = 1 << 16  # With fewer scores, tiles of 64 queries would leave most of the GPU idle.


@dataclass(frozen=True)
class LibraryCall:
    routine: LibraryRoutine
    operands: Sequence[Read]  # Only their base addresses are passed.


Action = Kernel | LibraryCall


class Operation(ABC):
    kernels: Sequence[Kernel]  # All are compiled in advance, so that a new shape needs no compilation.
    buffers: Sequence[Buffer] = ()  # The buffers that library calls access.
    library_sizes: Sequence[Symbol] = ()

    @abstractmethod
    def select_actions(self, evaluate_dim: DimEvaluator) -> Sequence[Action]:
        """Select generated kernels. They are valid for any sizes; `evaluate_dim` only affects speed."""

    def prefers_library(self, evaluate_dim: DimEvaluator) -> bool:
        return False

    def plan_library_actions(self, evaluate_dim: DimEvaluator) -> Sequence[Action]:
        """Plan actions that are valid only for these values of `library_sizes`; none if unsupported."""
        return ()


@dataclass
class KernelOperation(Operation):
    kernels: Sequence[Kernel]

    def select_actions(self, evaluate_dim: DimEvaluator) -> Sequence[Action]:
        return self.kernels


class AttentionOperation(Operation):
    def __init__(self, op: AttentionOp) -> None:
        attention, target = collapse_batch_axes(op.attention, op.target)
        self.kernels = FewQueriesKernel(attention, target), TiledAttentionKernel(attention, target)
        self._axes = attention.axes[0], attention.query_axis, attention.key_axis

    def select_actions(self, evaluate_dim: DimEvaluator) -> Sequence[Action]:
        batch_count, query_count, key_count = (evaluate_dim(get_extent(axis)) for axis in self._axes)
        is_small = query_count <= 4 or batch_count * query_count * key_count <= _MAX_UNTILED_SCORES
        return self.kernels[:1] if is_small else self.kernels[1:]
