"""The execution plan for one set of outputs, which is updated when a provider declines nodes."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from partita.errors import FallbackWarning, PartitaError, ProviderError, UnsupportedNode
from partita.execution import cancellation
from partita.execution.profiler import Activity
from partita.execution.program import ProgramBuilder
from partita.execution.replan import ReplanRequest
from partita.ir.graph import Graph, Node, Value
from partita.ir.value_info import ValueInfo
from partita.loading.model import Model
from partita.operators.decompositions import DECOMPOSITIONS
from partita.planning.deferred import DeferredExpander, get_named_outputs
from partita.planning.partition import Partitioner
from partita.planning.placement import NodePlacement, build_placements
from partita.planning.simplify import Simplifier
from partita.provider import HOST, Declined, Device, Executable, Provider, ReferenceProvider, Region
from partita.utils.locks import create_lock
from partita.utils.signals import reraise_signal_exception

Devices = tuple[Device, ...]


class Plan:
    run_on_host: Executable

    def __init__(
        self,
        model: Model,
        inputs: Mapping[Value, ValueInfo],
        outputs: Sequence[Value],
        providers: Sequence[Provider],
        reference: ReferenceProvider,
        allow_fallback: bool = True,
    ) -> None:
        self.model, self._inputs, self._outputs = model, inputs, outputs
        self._is_stale = False
        if model.custom_ops:
            providers = model.custom_ops.insert_tiers(providers, self._mark_stale)
        self._partitioner = Partitioner(providers, reference)
        self.allow_fallback = allow_fallback
        self.profiler = providers[0].settings.profiler if providers else None
        self._lock = create_lock()
        self._executables: dict[tuple[Any, ...], Executable] = {}
        # Whether host results are guaranteed to alias no other memory. It never becomes true again, because a run of an
        # earlier program may still be active.
        self.results_are_fresh = True
        self._simplify_graph()
        self._partition_graph()

    def _simplify_graph(self) -> None:
        partitioner = self._partitioner

        def is_supported(node: Node) -> bool:
            providers, reference_name = partitioner.providers, partitioner.reference.name
            # The CPU must not claim a node whose decomposition a higher-priority provider could run.
            if providers and providers[0].name != reference_name and DECOMPOSITIONS.find_entry(node):
                providers = [p for p in providers if p.name != reference_name or isinstance(p, ReferenceProvider)]
            # The reference provider is last and supports nearly every node, so search in reverse.
            return any(not partitioner.get_refusal(p, node) for p in reversed(providers))

        self._simplifier = Simplifier(self.model, partitioner.reference, is_supported, partitioner.find_provider)
        self.graph = self._simplifier.run(self._inputs, self._outputs)
        partitioner.expander = DeferredExpander(self._simplifier.deferred, self._plan_node)
        if self.profiler:
            self.profiler.register_nodes(self.user_nodes.values())

    def _mark_stale(self) -> None:
        """Make the next run rebuild the plan. An active run completes with the current one."""
        with self._lock:
            self._is_stale, self.run_on_host = True, self._build_and_run_on_host

    def _rebuild_if_stale(self) -> None:
        if self._is_stale:
            self._simplify_graph()
            self._partition_graph()
            self._is_stale = False

    def _plan_node(self, node: Node, inputs: Mapping[Value, ValueInfo]) -> Executable | None:
        """Build a separate plan for a deferred node. Return None if it would be deferred again."""
        outputs = get_named_outputs(node)
        model = replace(self.model, graph=Graph(list(inputs), outputs, [node]))
        providers, reference = self._partitioner.providers, self._partitioner.reference
        plan = Plan(model, inputs, outputs, providers, reference, self.allow_fallback)
        if plan._simplifier.node_statuses.get(node.path) == "deferred":
            return None
        return partial(plan.run, devices=plan.host_devices)

    def _partition_graph(self) -> None:
        self._partitioner.refusals = defaultdict(dict)
        self._regions = dict(self._partition_subgraphs(self.graph))
        self._programs: dict[tuple[Devices, Devices, bool], Executable] = {}
        self.run_on_host = self._build_and_run_on_host
        current = {(r.provider, *r.nodes) for group in self._regions.values() for r in group}
        for key in [key for key in self._executables if key[: key.index(None)] not in current]:
            del self._executables[key]

        outputs = self.graph.outputs
        producers = {v: r.provider for r in self._regions[self.graph] for v in r.outputs}
        self.output_devices = [producers[v].device if v in producers else HOST for v in outputs]
        # For each output, whether it aliases no other memory on the device that computes it.
        self.is_fresh = [v in producers and producers[v].returns_fresh_outputs for v in outputs]
        self.results_are_fresh &= len(set(outputs)) == len(outputs) and all(
            is_fresh or device != HOST for is_fresh, device in zip(self.is_fresh, self.output_devices, strict=True)
        )

    def _partition_subgraphs(self, graph: Graph) -> Iterator[tuple[Graph, list[Region]]]:
        regions = self._partitioner.partition_graph(graph)
        yield graph, regions
        for body in (body for region in regions for body in region.separate_bodies):
            yield from self._partition_subgraphs(body)

    @property
    def single_region(self) -> Region | None:
        """The region that reads every input and computes every output, if there is one."""
        graph, regions = self.graph, self._regions[self.graph]
        if self.profiler:  # The fast path would bypass the timers.
            return None
        if len(regions) != 1 or not self.results_are_fresh or not graph.inputs:
            return None
        region = regions[0]
        covers_graph = set(region.inputs) == set(graph.inputs) and set(region.outputs) == set(graph.outputs)
        return region if covers_graph else None

    @property
    def user_nodes(self) -> Mapping[str, Node]:
        """The model's nodes by path, including those in subgraphs and in calls of local functions."""
        return self._simplifier.user_nodes

    def get_placements(self) -> list[NodePlacement]:
        with self._lock:
            self._rebuild_if_stale()
            regions = [region for group in self._regions.values() for region in group]
            simplifier, refusals = self._simplifier, self._partitioner.refusals
            return build_placements(simplifier.user_nodes, simplifier.node_statuses, regions, refusals)

    def run(self, inputs: Sequence[Any], devices: tuple[Devices, Devices]) -> Sequence[Any]:
        """Run the plan, replanning as needed. `devices` has the device of each input, and of each output."""
        while True:
            try:
                return self.get_program(devices, cancellation.is_cancellable())(inputs)
            except ReplanRequest as replan:
                self.reassign_nodes(replan)

    def _build_and_run_on_host(self, inputs: Sequence[Any]) -> Sequence[Any]:
        with self._lock:
            self.run_on_host = program = self.get_program(self.host_devices)
        return program(inputs)

    @property
    def host_devices(self) -> tuple[Devices, Devices]:
        return (HOST,) * len(self._inputs), (HOST,) * len(self._outputs)

    def get_program(self, devices: tuple[Devices, Devices], is_cancellable: bool = False) -> Executable:
        """Return an executable, which raises `ReplanRequest` if a provider declines at run time.

        A cancellable program shares the compiled regions, and checks for cancellation before each region and subgraph.
        """
        key = *devices, is_cancellable
        with self._lock:
            self._rebuild_if_stale()
            while key not in self._programs:
                # Requests are batched, because replanning after each would take quadratic time.
                declines: list[ReplanRequest] = []
                program = self._build_program(self.graph, *key, declines)
                if program and self.profiler:
                    program = self.profiler.wrap_timer(program, Activity("Session", "model_run"))
                if program:
                    self._programs[key] = program
                else:
                    self.reassign_nodes(*declines)
            return self._programs[key]

    def _build_program(
        self,
        graph: Graph,
        input_devices: Devices,
        output_devices: Devices,
        is_cancellable: bool,
        declines: list[ReplanRequest],
    ) -> Executable | None:
        """Compile `graph`, appending each declined region to `declines`. Return None unless `declines` is empty."""

        def add_check(executable: Executable) -> Executable:
            return cancellation.add_cancellation_check(executable) if is_cancellable else executable

        builder = ProgramBuilder([*graph.inputs, *graph.captures], input_devices, self.profiler)
        for region in self._regions[graph]:
            bodies = region.separate_bodies
            for body in bodies:
                devices = (HOST,) * len(body.inputs + body.captures), (HOST,) * len(body.outputs)
                if executable := self._build_program(body, *devices, is_cancellable, declines):
                    region.bodies[body] = add_check(executable)
            if bodies and declines:
                continue
            # A region that replanning leaves unchanged reuses its executable.
            key = region.provider, *region.nodes, None, *region.outputs
            try:
                if bodies or key not in self._executables:
                    self._executables[key] = _compile_region(region)
            except ReplanRequest as replan:
                declines.append(replan)
            if not declines:
                builder.add_region(region, add_check(self._executables[key]))
        return None if declines else builder.build_executable(graph, output_devices)

    def reassign_nodes(self, *replans: ReplanRequest) -> None:
        with self._lock:
            declined = self._partitioner.declined
            # A request with no remaining nodes has already been handled by another thread.
            requests = [(replan, nodes) for replan in replans if (nodes := replan.get_declined_nodes(declined))]
            failures = [(replan, nodes) for replan, nodes in requests if replan.declined.is_failure]
            if failures and not self.allow_fallback:
                replan, nodes = failures[0]
                raise ProviderError(f"{replan.describe_failure(nodes)}: {replan.declined}") from replan.declined
            new_refusals = [(declined[node.path], replan) for replan, nodes in requests for node in nodes]
            try:
                for reasons, replan in new_refusals:
                    reasons[replan.region.provider.label] = str(replan.declined) or "declined"
                if new_refusals:
                    self._repartition_graph()
            except BaseException:  # No other provider supports a node, or a signal handler raised.
                self._mark_stale()
                for reasons, replan in new_refusals:
                    reasons.pop(replan.region.provider.label, None)
                raise
        for replan, nodes in failures:
            message = f"{replan.describe_failure(nodes)}, so another provider runs it: {replan.declined}"
            if replan.region.provider.settings.warns:
                warnings.warn(message, FallbackWarning, stacklevel=4)

    def _repartition_graph(self) -> None:
        try:
            self._partition_graph()
        except UnsupportedNode:  # Other providers may support the node's expansion.
            self._simplify_graph()
            self._partition_graph()


def _compile_region(region: Region) -> Executable:
    try:
        executable = region.provider.compile(region)
    except Exception as error:
        reraise_signal_exception(error)
        _raise_from_provider(region, error)

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            return executable(inputs)
        except Exception as error:
            reraise_signal_exception(error)
            _raise_from_provider(region, error)

    return run


def _raise_from_provider(region: Region, error: Exception) -> NoReturn:
    """Convert a refusal or a provider's crash to `ReplanRequest`. Reraise errors of the model or its inputs."""
    if isinstance(error, Declined):
        raise ReplanRequest(region, error) from None
    # Running out of memory depends on the inputs, so it does not disqualify the provider.
    if isinstance(error, PartitaError | ReplanRequest | MemoryError):
        raise error
    failure = Declined(f"{type(error).__name__}: {error}", is_failure=True)
    failure.__cause__ = error
    raise ReplanRequest(region, failure) from None
