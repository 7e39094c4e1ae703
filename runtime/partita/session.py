"""`InferenceSession`: load a model, plan it and run it."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from partita import provider_registry
from partita.api.fast_path import FastPath
from partita.api.input_validation import InputValidator
from partita.api.ort_value import OrtValue, copy_aliased_results
from partita.api.run_options import RunOptions, call_with_options
from partita.errors import InvalidArgument
from partita.execution.profiler import Profiler
from partita.execution.replan import ReplanRequest
from partita.loading.archive import Archive
from partita.loading.files import ModelSource
from partita.loading.metadata import ModelMetadata, NodeArg
from partita.loading.model import load_model
from partita.loading.reader import read_value_info
from partita.options import SessionOptions
from partita.planning.placement import NodePlacement
from partita.planning.plan import Plan
from partita.provider import HOST, Device, Provider
from partita.provider_registry import ProviderSpec
from partita.utils import logs
from partita.utils.locks import create_lock, defer_fork
from partita.utils.signals import reraise_signal_exception

if TYPE_CHECKING:
    from partita.api.io_binding import IOBinding

_MAX_EXTRA_PLANS = 8  # Plans for intermediate values or overridden initializers.


class InferenceSession:
    """A loaded and planned model. It is thread-safe."""

    # With slots, `__dict__` holds only the attributes of a subclass or the caller, which are pickled unchanged.
    __slots__ = (  # noqa: RUF023
        "_options", "_settings", "_model", "_model_path", "_validators", "_output_names", "_output_indices",
        "_provider_specs", "_tiers", "devices", "_plan", "_extra_plans", "_fast_path", "_lock", "_allow_fallback",
        "_providers", "_provider_options", "__dict__", "__weakref__",
    )  # fmt: skip

    def __init__(
        self,
        path_or_bytes: ModelSource | Archive,
        sess_options: SessionOptions | None = None,
        providers: Sequence[ProviderSpec] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **hints: Any,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise InvalidArgument(
                f"sess_options has type {type(sess_options).__name__}; expected SessionOptions."
                " Use providers= to select providers"
            )
        self._options = options = replace(sess_options or SessionOptions())
        self._settings = options.create_settings()
        self._allow_fallback = bool(int(hints.pop("enable_fallback", True))) and options.allow_fallback
        if unknown_names := hints.keys() - {"disabled_optimizers", "read_config_from_model"}:
            warnings.warn(f"InferenceSession ignores {sorted(unknown_names)}", stacklevel=3)
        with defer_fork():
            specs = provider_registry.attach_options(providers or options.providers, provider_options)
            tiers = provider_registry.select_tiers(specs, self._settings, options.allow_fallback)
            model = load_model(path_or_bytes, options.create_custom_op_library(), options.free_dimensions)
            self._model, self._model_path = model, model.file and os.fspath(model.file)
            self._validators = [InputValidator.from_node_arg(arg) for arg in model.inputs]
            self._output_names = [arg.name for arg in model.outputs]
            self._output_indices = {name: index for index, name in enumerate(self._output_names)}
            self._lock = create_lock()
            self._install_providers(specs, tiers)
            if options.optimized_model_filepath:
                model.archive.save(options.optimized_model_filepath)

    def __getstate__(self) -> dict[str, Any]:
        options = replace(self._options, optimized_model_filepath="")
        arguments = self._model.archive, options, self._provider_specs
        return {"arguments": arguments, "recovers": self._allow_fallback, "others": vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        InferenceSession.__init__(self, *state["arguments"], enable_fallback=state["recovers"])
        vars(self).update(state["others"])

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Compute the values in `output_names`, or all outputs. The caller owns the results."""
        if run_options is not None:
            # A single call has no cancellation point, so the fast path omits no check.
            is_single_call = (fast_path := self._fast_path) and fast_path.is_single_call
            run = InferenceSession.run if is_single_call else InferenceSession._run_on_host
            return call_with_options(run_options, run, self, output_names, input_feed)
        if (fast_path := self._fast_path) is not None:
            try:
                if len(input_feed) == fast_path.input_count:
                    results: Any = fast_path.region.fast_call(fast_path.gather_inputs(input_feed))
                    if results is not None:
                        if fast_path.is_ordered and (not output_names or output_names == fast_path.output_names):
                            return results
                        return fast_path.select_outputs(results, output_names)
            except (KeyError, TypeError) as error:
                reraise_signal_exception(error)
        plan = self._plan
        try:
            # The common case: exactly the model's inputs, and only model outputs requested.
            if len(input_feed) != len(self._validators):
                raise KeyError
            inputs = [validator.convert_value(input_feed[validator.name]) for validator in self._validators]
            # A comprehension would make Python 3.11 allocate a closure cell on every call.
            indices = [*map(self._output_indices.__getitem__, output_names)] if output_names else None
        except (KeyError, TypeError, InvalidArgument) as error:
            reraise_signal_exception(error)
        else:
            try:
                results = plan.run_on_host(inputs)
            except ReplanRequest as replan:
                plan.reassign_nodes(replan)
                results = plan.run(inputs, plan.host_devices)
                self._update_fast_path()
            if indices is None and plan.results_are_fresh:
                return list(results)
            results = [*map(results.__getitem__, indices)] if indices else results
            is_fresh = plan.results_are_fresh and indices and len(set(indices)) == len(indices)
            return list(results) if is_fresh else copy_aliased_results(results, inputs)
        return self._run_on_host(output_names, input_feed)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which then calls `callback(results, user_data, error_text)`."""
        with defer_fork():
            from partita.api import async_runs

        feeds = dict(input_feed) if isinstance(input_feed, Mapping) else input_feed
        run = partial(InferenceSession.run, self, output_names, feeds, run_options)
        async_runs.submit_run(run, callback, user_data)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Run like `run`, but leave each result on the device that computed it."""
        names = self._check_names(output_names)
        return call_with_options(run_options, self._run_on_devices, names, [None] * len(names), input_dict_ort_values)

    def io_binding(self) -> "IOBinding":
        with defer_fork():
            from partita.api.io_binding import IOBinding

        return IOBinding(self)

    def run_with_iobinding(self, iobinding: "IOBinding", run_options: RunOptions | None = None) -> None:
        if not iobinding.output_targets:
            raise InvalidArgument("iobinding has no bound output; call bind_output first")
        targets = list(iobinding.output_targets.values())
        devices = [t.device if isinstance(t, OrtValue) else t for t in targets]
        names = self._check_names(list(iobinding.output_targets))
        results = call_with_options(run_options, self._run_on_devices, names, devices, iobinding.inputs)
        for index, target in enumerate(targets):
            if isinstance(target, OrtValue):
                target.assign_buffer(results[index].buffer)
                results[index] = target
        iobinding.results = results

    def get_inputs(self) -> list[NodeArg]:
        return list(self._model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._model.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._model.overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model.metadata

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys(tier.name for tier in self._tiers))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        def format_option(value: Any) -> str:
            return str(int(value) if isinstance(value, bool) else value)

        return {t.name: {key: format_option(value) for key, value in t.options.items()} for t in self._tiers}

    def set_providers(
        self,
        providers: Sequence[ProviderSpec] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Plan the loaded model for other providers. On failure, the session is unchanged."""
        specs = provider_registry.attach_options(providers or self._options.providers, provider_options)
        with defer_fork():
            tiers = provider_registry.select_tiers(specs, self._settings, self._options.allow_fallback)
            self._install_providers(specs, tiers)

    def disable_fallback(self) -> None:
        """Make a provider's crash raise an error instead of reassigning its nodes."""
        self._set_fallback(False)

    def enable_fallback(self) -> None:
        self._set_fallback(True)

    def get_session_options(self) -> SessionOptions:
        return replace(self._options)

    def placement(self) -> list[NodePlacement]:
        """Return the placement record of each node under the current plan."""
        return self._plan.get_placements()

    @property
    def profiler(self) -> Profiler | None:
        """The profiler, if `enable_profiling` is set."""
        return self._plan.profiler

    def end_profiling(self) -> str:
        """Write the profile and stop recording. Return the file name, or "" if the session is not recording."""
        if not (self.profiler and self.profiler.is_recording):
            return ""
        return self.profiler.write_trace(self._options.profile_file_prefix)

    def get_profiling_start_time_ns(self) -> int:
        return self.profiler.start_time_ns if self.profiler else 0

    def _install_providers(self, specs: Sequence[ProviderSpec], tiers: list[Provider]) -> None:
        with defer_fork():
            from cachetools import LRUCache  # Imported here to keep `import partita` fast.

        plan = self._make_plan(tiers, self._output_names, [])
        plan.get_program(plan.host_devices)
        with self._lock:
            self._provider_specs, self._tiers, self._plan = specs, tiers, plan
            self._extra_plans: LRUCache[tuple[tuple[str, ...], ...], Plan] = LRUCache(_MAX_EXTRA_PLANS)
        self._update_fast_path()
        self.devices = list(dict.fromkeys(t.device for t in tiers if t.device != HOST))
        # onnxruntime's clients read these private attributes, and `_model_path`.
        self._provider_options = InferenceSession.get_provider_options(self)
        self._providers = list(self._provider_options)
        if (severity := self._settings.log_severity) <= logs.INFO:
            logs.log_placement(plan.get_placements(), severity, self._options.logid)

    def _set_fallback(self, allow_fallback: bool) -> None:
        with self._lock:
            self._allow_fallback = allow_fallback
            for plan in (self._plan, *self._extra_plans.values()):
                plan.allow_fallback = allow_fallback

    def _update_fast_path(self) -> None:
        plan, fast_path = self._plan, None
        if region := plan.single_region:
            inputs = [validator.name for validator in self._validators]
            fast_path = FastPath(region, plan.graph, inputs, self._output_names)
        self._fast_path: FastPath | None = fast_path

    def _make_plan(self, tiers: list[Provider], outputs: Sequence[str], overridden: Sequence[NodeArg]) -> Plan:
        values = self._model.values
        inputs = {value: value.info for value in self._model.graph.inputs}
        inputs |= {values[arg.name]: read_value_info(arg.proto) for arg in overridden}
        output_values = [values[name] for name in outputs]
        reference = provider_registry.get_reference_type()()
        return Plan(self._model, inputs, output_values, tiers, reference, self._allow_fallback)

    def _get_plan(self, names: list[str], overridden: list[NodeArg]) -> tuple[Plan, list[str]]:
        """Return a plan that computes `names`, and the names of that plan's outputs."""
        outputs = self._output_names if self._output_indices.keys() >= set(names) else sorted(set(names))
        if outputs is self._output_names and not overridden:
            return self._plan, outputs
        key = tuple(outputs), tuple(arg.name for arg in overridden)
        with self._lock:
            if key not in self._extra_plans:
                self._extra_plans[key] = self._make_plan(self._tiers, outputs, overridden)
            return self._extra_plans[key], outputs

    def _check_names(self, names: Sequence[str] | None) -> list[str]:
        if isinstance(names, str | Mapping):
            raise InvalidArgument(
                f"output_names has type {type(names).__name__}; expected a list of output names or None"
            )
        for name in names or ():
            if not isinstance(name, str) or name not in self._model.values:
                raise InvalidArgument(f"the model has no value {name!r}; outputs: {self._output_names}")
        return list(names or self._output_names)

    def _run_on_host(self, names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        names = self._check_names(names)
        return [value.buffer for value in self._run_on_devices(names, [HOST] * len(names), input_feed)]

    def _run_on_devices(
        self, names: list[str], devices: Sequence[Device | None], input_feed: Mapping[str, Any]
    ) -> list[OrtValue]:
        """Run with inputs on any device. A result whose entry in `devices` is None stays on its device."""
        if not isinstance(input_feed, Mapping):
            raise InvalidArgument(f"input_feed has type {type(input_feed).__name__}; expected a dict of arrays by name")
        overridden = [arg for arg in self._model.overridable_initializers if arg.name in input_feed]
        validators = [*self._validators, *map(InputValidator.from_node_arg, overridden)]
        expected = [validator.name for validator in validators]
        if unknown_names := input_feed.keys() - expected:
            raise InvalidArgument(f"the model has no input {min(unknown_names, key=str)!r}; inputs: {expected}")
        if missing := [
            validator.name for validator in validators if validator.name not in input_feed and not validator.is_optional
        ]:
            raise InvalidArgument(f"inputs {missing} are missing; input_feed has {list(input_feed)}")
        inputs = [self._convert_input(validator, input_feed.get(validator.name)) for validator in validators]

        plan, outputs = self._get_plan(names, overridden)
        source_devices = dict(zip(outputs, plan.output_devices, strict=True))
        target_devices = source_devices | {name: device for name, device in zip(names, devices, strict=True) if device}
        buffers = [value.buffer for value in inputs]
        transfer_devices = tuple(value.device for value in inputs), tuple(target_devices[name] for name in outputs)
        computed = dict(zip(outputs, plan.run(buffers, transfer_devices), strict=True))
        results = [computed[name] for name in names]
        if not plan.results_are_fresh or len(set(names)) < len(names):
            results = copy_aliased_results(results, buffers)
        is_fresh = dict(zip(outputs, plan.is_fresh, strict=True))
        claimed_ids = {id(buffer) for buffer in buffers}
        for index, name in enumerate(names):
            result, device = results[index], target_devices[name]
            may_be_view = device == source_devices[name] and not is_fresh[name]
            if device != HOST and (may_be_view or id(result) in claimed_ids):
                results[index] = device.copy(result)
            claimed_ids.add(id(result))
        return [OrtValue(result, target_devices[name]) for name, result in zip(names, results, strict=True)]

    def _convert_input(self, validator: InputValidator, value: Any) -> OrtValue:
        if isinstance(value, OrtValue):
            if value.device != HOST:
                return OrtValue(validator.check_tensor(value.buffer), value.device)
            value = value.buffer
        for device in self.devices:
            if (buffer := device.adopt(value)) is not None:
                return OrtValue(validator.check_tensor(buffer), device)
        return OrtValue(validator.convert_value(value))
