"""The NumPy tier's kernels, by operator and opset.

A kernel takes NumPy arrays (a list for a sequence, a dict for a map, None for an omitted input or an empty optional, a
`Subgraph` for a graph attribute) and returns one value or a tuple. It may return views and never writes to an input. It
raises ValueError or IndexError with the cause; the tier adds the node's name.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from partita.operators.registry import OperatorTable, SupportTraits


@dataclass(frozen=True)
class KernelTraits(SupportTraits):
    # The kernel emits no floating-point warning, so a region of such kernels skips the cost of `np.errstate`.
    quiet: bool = False


KERNELS = OperatorTable(KernelTraits)
register_kernel = KERNELS.register


def prepare_once(prepare: Callable[..., Callable[[Any], Any]]) -> Callable[..., Any]:
    """Create a kernel from `prepare`, which takes the attributes and returns a function of one input.

    `prepare` is called once per node, so it can build lookup tables.
    """

    def run_kernel(x: Any, *, node_state: dict[str, Any], **attributes: Any) -> Any:
        if "run" not in node_state:
            node_state["run"] = prepare(**attributes)
        return node_state["run"](x)

    vars(run_kernel)["is_prepared"] = True  # A caller may then call `node_state["run"]` directly.
    # Nodes are validated against the signature, so it must name the attributes.
    own_parameters, attributes = (
        list(inspect.signature(function).parameters.values()) for function in (run_kernel, prepare)
    )
    vars(run_kernel)["__signature__"] = inspect.Signature(own_parameters[:2] + attributes)
    return run_kernel
