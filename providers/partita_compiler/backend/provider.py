"""The base class of the providers that use the compiler."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import onnx

from partita.ir import dtypes
from partita.ir.graph import Node
from partita.operators.host_evaluation import is_host_evaluable
from partita.operators.inference import SHAPE_RULES
from partita.operators.inference.element_types import list_allowed_dtypes
from partita.operators.inference.outputs import INVALID_NODE_ERRORS
from partita.operators.registry import OperatorEntry
from partita.operators.schemas import get_schema
from partita.provider import Executable, OpSupport, Provider, Region
from partita.utils.signals import suppress_errors
from partita_compiler.backend.compiled_region import CompiledProgram, CompiledRegion
from partita_compiler.frontend.if_inlining import get_inlining_refusal
from partita_compiler.ir.kernel_ops import Program
from partita_compiler.ir.tensors import Tensor
from partita_compiler.lowering import LOWERINGS
from partita_compiler.lowering.registry import LoweringTraits


class CompilingProvider(Provider):
    """Supports every node that has a lowering, and compiles a region on its first call."""

    returns_fresh_outputs = True
    inlines_bodies = True
    widens_constants = True
    element_types: ClassVar[tuple[np.dtype, ...]] = (*dtypes.FLOATS, *dtypes.INTEGERS, dtypes.BOOL)
    max_shapes: ClassVar[int] = 1024
    # The optional primitives that this back end has kernels for. A lowering requires one by its `primitive` trait.
    extra_primitives: ClassVar[tuple[type, ...]] = ()

    @property
    def int8_operand_dtype(self) -> np.dtype | None:
        """The 8-bit dtype that the back end can multiply by int8 weights, if any."""
        return None

    def prepare_region(self, region: Region) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def run_passes(self, outputs: Sequence[Tensor]) -> None:
        """Apply the optional passes that the back end benefits from."""

    @abstractmethod
    def compile_program(self, program: Program) -> CompiledProgram: ...

    def supported_ops(self) -> Iterator[OpSupport]:
        for versions in LOWERINGS:
            entry = versions[0]
            if not self._supports_lowering(entry):
                continue
            opset = entry.until or onnx.defs.onnx_opset_version()
            supported = set(self.element_types) - set(entry.traits.unsupported_dtypes)
            names = {dtype.name for dtype in supported}
            allowed = [n for n in list_allowed_dtypes(entry.domain, entry.op_type, opset) if n in names]
            opsets, limits = (versions[-1].since, entry.until), entry.traits.limits
            yield OpSupport(entry.domain, entry.op_type, opsets, tuple(allowed), limits)

    def refusal(self, node: Node) -> str | None:
        entry = LOWERINGS.find_entry(node)
        if (
            entry is None
            or not self._supports_lowering(entry, node)
            or not (node.subgraphs or SHAPE_RULES.find_entry(node))
        ):
            return f"no lowering for {node.operator} at opset {node.opset}"
        for value in filter(None, (*node.inputs, *node.outputs)):
            if not value.info.is_tensor:
                return f"'{value.name}' is not a tensor"
            if value.dtype is None:
                return f"the dtype of '{value.name}' is unknown"
            if value.dtype not in self.element_types:
                return f"{dtypes.get_name(value.dtype)} is not compiled"
        if (first := node.reads[:1]) and first[0].dtype in entry.traits.unsupported_dtypes:
            return f"{node.operator} is not compiled for {dtypes.get_name(first[0].dtype)}"
        if node.operator == "If" and (reason := get_inlining_refusal(node)):
            return reason
        if any(value.is_shape_input for value in node.outputs) and not is_host_evaluable(node):
            return "its result decides a shape, so it must reach the host"
        schema = get_schema(node.domain, node.op_type, node.opset)
        if schema and (unknown_names := node.attributes.keys() - schema.attributes.keys()):
            return f"unknown attribute {min(unknown_names)!r}"
        if mismatch := entry.get_signature_mismatch(node, leading=1):
            return mismatch
        predicate = entry.traits.predicate
        with suppress_errors(*INVALID_NODE_ERRORS):  # The reference provider reports an invalid node.
            if predicate is None or predicate(node):
                return None
        return f"limited to: {entry.traits.limits}"

    def _supports_lowering(self, entry: OperatorEntry[LoweringTraits], node: Node | None = None) -> bool:
        """Return whether the back end has the primitive that `entry` needs for `node`, or by default for some node."""
        if (needs := entry.traits.needs_primitive) and not (node and needs(node)):
            return True
        return entry.traits.primitive in (None, *self.extra_primitives)

    def compile(self, region: Region) -> Executable:
        return CompiledRegion(region, self, self.max_shapes).run
