"""Run a region: select the specialization for the current inputs, and predict."""

import functools
import weakref
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache

from partita.ir import dtypes
from partita.ir.graph import Value
from partita.ir.value_info import ValueInfo
from partita.provider import Declined, Executable, Region
from partita.utils.locks import create_lock
from partita.utils.properties import cached_property
from partita_coreml import tensor_types
from partita_coreml.conversion.package import save_package
from partita_coreml.conversion.specialization import PossiblyInvalidInput, Specialization, find_specialized_values
from partita_coreml.runtime.model_cache import ModelCache
from partita_coreml.runtime.ranges import RangeChecker
from partita_coreml.runtime.verification import describe_mismatch

MAX_SPECIALIZATIONS = 8  # Loaded models per region. Each has its own copy of the weights.
MAX_CONSECUTIVE_MISSES = 12  # Consecutive calls that each need a new program, as in a decoder.

# Core ML releases its inputs shortly after predicting, on a thread without the GIL, and freeing an array there
# crashes Python. The buffers of evicted models are therefore kept alive here.
_RETIRED_BUFFERS: deque[Any] = deque(maxlen=4 * MAX_SPECIALIZATIONS)

Arrays = Mapping[Value, np.ndarray]


class _LoadedModel:
    """One compiled specialization. Its lock protects the input buffers, which every call reuses."""

    def __init__(self, specialization: Specialization, model_cache: ModelCache, precision: str) -> None:
        self.specialization, self.range_checker = specialization, RangeChecker(specialization)
        self.is_verified = False
        self._model_cache, self._precision = model_cache, precision
        self._lock = create_lock()
        self._inputs = {f"input_{i}": value for i, value in enumerate(specialization.inputs)}
        self._outputs = {f"output_{i}": value for i, value in enumerate(specialization.outputs)}
        infos = {name: specialization.get_info(value) for name, value in self._inputs.items()}
        self._buffers = {
            name: np.empty(tensor_types.get_program_shape(info.dims), tensor_types.get_feature_dtype(info))
            for name, info in infos.items()
        }
        self._predict: Any = None

    def predict(self, feeds: Arrays) -> Arrays:
        if not self._outputs:
            return {}
        with self._lock:
            self._predict = self._predict or self._load_model()
            for name, value in self._inputs.items():
                np.copyto(self._buffers[name], feeds[value], casting="unsafe")
            features = self._predict(dict(self._buffers))
            return {
                value: tensor_types.convert_output(features[name], self.specialization.get_info(value))
                for name, value in self._outputs.items()
            }

    def _load_model(self) -> Any:
        save = functools.partial(save_package, self.specialization, self._inputs, self._outputs, self._precision)
        predict = self._model_cache.load_model(f"{self.specialization.compute_digest()} {self._precision}", save)
        weakref.finalize(self, _RETIRED_BUFFERS.append, self._buffers)
        return predict


class RegionRunner:
    def __init__(self, region: Region, model_cache: ModelCache, precision: str) -> None:
        self._region, self._model_cache, self._precision = region, model_cache, precision
        self._specialized_values = find_specialized_values(region.nodes)
        self._models: LRUCache[Hashable, _LoadedModel] = LRUCache(MAX_SPECIALIZATIONS)
        self._consecutive_misses = 0
        self._lock = create_lock()

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        feeds = dict(zip(self._region.inputs, inputs, strict=True))
        try:
            model = self._get_model(feeds)
            model.range_checker.check_feeds(feeds)
        except PossiblyInvalidInput:
            self._reference_executable(inputs)  # Raises the reference's error if the feeds are invalid.
            raise
        # Run the reference first, so that invalid feeds never reach Core ML.
        expected = None if model.is_verified else self._reference_executable(inputs)
        computed = model.predict(feeds)
        results = [
            computed[value] if value in computed else np.array(model.specialization.get_info(value).constant)
            for value in self._region.outputs
        ]
        if expected is not None:
            self._verify_results(results, expected)
            model.is_verified = True
        return results

    def _get_model(self, feeds: Arrays) -> _LoadedModel:
        key = tuple(
            (array.shape, array.tobytes() if value in self._specialized_values else None)
            for value, array in feeds.items()
        )
        with self._lock:
            if key in self._models:
                self._consecutive_misses = 0
                return self._models[key]
            self._consecutive_misses += 1
            is_deterministic = self._region.provider.settings.is_deterministic
            if self._consecutive_misses > MAX_CONSECUTIVE_MISSES and not is_deterministic:
                raise Declined(f"{MAX_CONSECUTIVE_MISSES} consecutive calls had new shapes, each needing a compile")
            infos = {value: ValueInfo(x.dtype, x.shape) for value, x in feeds.items()}
            infos |= {v: ValueInfo.from_array(np.array(x)) for v, x in feeds.items() if v in self._specialized_values}
            self._models[key] = _LoadedModel(Specialization(self._region, infos), self._model_cache, self._precision)
            return self._models[key]

    @cached_property
    def _reference_executable(self) -> Executable:
        return self._region.reference.compile(self._region)

    def _verify_results(self, results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
        uses_float16 = self._precision == "float16" or any(
            value.dtype == dtypes.FLOAT16 for node in self._region.nodes for value in node.outputs
        )
        for value, actual, expected_array in zip(self._region.outputs, results, expected, strict=True):
            if mismatch := describe_mismatch(actual, expected_array, uses_float16):
                reason = f"its first prediction of '{value.name}' is incorrect: {mismatch}"
                raise Declined(reason, is_failure=True)
