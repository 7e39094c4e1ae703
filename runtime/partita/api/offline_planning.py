"""Plan a model without a session, and without the providers' hardware."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from partita import provider_registry
from partita.errors import InvalidArgument
from partita.ir.graph import Graph
from partita.loading.files import ModelSource
from partita.loading.model import Model, load_model
from partita.options import SessionOptions
from partita.planning.placement import NodePlacement
from partita.planning.plan import Plan
from partita.planning.simplify import Simplifier
from partita.provider_registry import ProviderSpec


def plan_placement(
    model: ModelSource,
    providers: Sequence[ProviderSpec] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    options: SessionOptions | None = None,
) -> list[NodePlacement]:
    """Return the placement of each node for `providers`, without requiring their hardware.

    `shapes` maps input names to static shapes. `options` supplies custom operators.
    """
    return create_offline_plan(model, providers, shapes, options).get_placements()


def create_offline_plan(
    model: ModelSource,
    providers: Sequence[ProviderSpec] | None,
    shapes: Mapping[str, Sequence[int]] | None,
    options: SessionOptions | None = None,
) -> Plan:
    """Return the plan that `plan_placement` reports. It is for inspection, not for execution."""
    options = options or SessionOptions()
    specs, settings = providers or options.providers, options.create_settings()
    tiers = provider_registry.select_tiers(specs, settings, allow_fallback=True, needs_hardware=False)
    loaded_model = load_model(model, options.create_custom_op_library(), options.free_dimensions)
    inputs = {value: value.info for value in loaded_model.graph.inputs}
    for name, shape in (shapes or {}).items():
        if (value := loaded_model.values.get(name)) not in inputs:
            raise InvalidArgument(f"shapes: the model has no input {name!r}; inputs: {[v.name for v in inputs]}")
        inputs[value] = replace(value.info, shape=tuple(map(int, shape)))
    return Plan(loaded_model, inputs, loaded_model.graph.outputs, tiers, provider_registry.get_reference_type()())


def simplify_model(model: Model, shapes: Mapping[str, Sequence[int]]) -> Graph:
    """Return the graph, simplified for the reference provider. `shapes` has the shape of every input, by name."""
    reference = provider_registry.get_reference_type()()
    inputs = {value: replace(value.info, shape=tuple(shapes[value.name])) for value in model.graph.inputs}
    simplifier = Simplifier(model, reference, lambda node: not reference.refusal(node), lambda _: reference)
    return simplifier.run(inputs, model.graph.outputs)
