"""Control flow. The tracer traces subgraphs itself, so these entries only declare support."""

from typing import Any

from partita.ir.graph import Graph
from partita_compiler.ir.templates import WhileLoop
from partita_compiler.ir.tensors import Tensor
from partita_compiler.lowering.registry import lowering

_FIXED_SHAPE_LIMITS = "carried values that keep their shapes"


@lowering("If", limits="a condition that follows from shapes or from scalar integer inputs")
def if_(*_: Any, then_branch: Graph, else_branch: Graph) -> Tensor:
    raise ValueError("If has a condition that was not resolved during tracing")


@lowering("Loop", primitive=WhileLoop, limits=f"{_FIXED_SHAPE_LIMITS}; scan outputs of a known length")
@lowering("Scan", since=9, primitive=WhileLoop, limits=_FIXED_SHAPE_LIMITS)
def loop(*_: Any, body: Graph, **__: Any) -> Tensor:
    raise ValueError("Loop or Scan has a body that was not traced")
