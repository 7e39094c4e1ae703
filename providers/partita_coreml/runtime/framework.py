"""The calls that require macOS. The rest of this package runs on any platform."""

import importlib.util
import platform
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from partita_coreml.lazy_import import INSTALL_HINT, import_coremltools

Predict = Callable[[dict[str, np.ndarray]], Mapping[str, np.ndarray]]

# Maps onnxruntime's names to those of coremltools.
COMPUTE_UNITS = {"ALL": "ALL", "CPUOnly": "CPU_ONLY", "CPUAndGPU": "CPU_AND_GPU", "CPUAndNeuralEngine": "CPU_AND_NE"}
_MIN_MACOS_VERSION = 13


class Framework:
    def get_unavailability_reason(self) -> str | None:
        if (system := sys.platform) != "darwin":
            return f"Core ML needs macOS, and this is {system}; `partita export` works here"
        version = platform.mac_ver()[0]
        if int(version.partition(".")[0] or 0) < _MIN_MACOS_VERSION:
            return f"it needs macOS {_MIN_MACOS_VERSION} or later, and this is {version}"
        if importlib.util.find_spec("coremltools") is None:
            return f"coremltools is missing; {INSTALL_HINT}"
        return None

    def compile_model(self, package: Path, destination: Path) -> None:
        import_coremltools().utils.compile_model(str(package), str(destination))

    def load_model(self, compiled: Path, compute_units: str) -> Predict:
        ct = import_coremltools()
        units = ct.ComputeUnit[COMPUTE_UNITS[compute_units]]
        return ct.models.CompiledMLModel(str(compiled), units).predict
