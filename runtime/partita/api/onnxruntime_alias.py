"""Install Partita under the package name `onnxruntime`."""

import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from partita import provider_registry
from partita.capi import build_and_package_info
from partita.provider import HOST, Settings
from partita.utils.locks import defer_fork

# The Partita module that implements each onnxruntime module.
_TARGET_MODULES = {
    "onnxruntime": "partita",
    "onnxruntime.backend": "partita.backend",
    "onnxruntime.capi": "partita.capi",
    "onnxruntime.capi._pybind_state": "partita.capi.onnxruntime_pybind11_state",
    "onnxruntime.capi.onnxruntime_inference_collection": "partita",
    "onnxruntime.capi.build_and_package_info": "partita.capi.build_and_package_info",
    "onnxruntime.capi.onnxruntime_pybind11_state": "partita.capi.onnxruntime_pybind11_state",
}


class _AliasModule(ModuleType):
    """Forwards attribute access to a Partita module. Its empty `__path__` hides onnxruntime's real submodules."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        origin = sys.modules["partita"].__file__
        self.__spec__ = ModuleSpec(name, None, origin=origin, is_package=True)
        self.__path__, self.__file__, self.__package__ = [], origin, name

    def __getattr__(self, name: str) -> Any:
        with defer_fork():
            return getattr(importlib.import_module(_TARGET_MODULES[self.__name__]), name)

    def __dir__(self) -> list[str]:
        with defer_fork():
            module = importlib.import_module(_TARGET_MODULES[self.__name__])
        return sorted({*vars(self), *dir(module), *getattr(module, "__all__", ())})


def install_as_onnxruntime() -> None:
    """Make every later `import onnxruntime` in this process resolve to Partita."""
    imported_module = sys.modules.get("onnxruntime")
    if isinstance(imported_module, _AliasModule):
        return
    if hasattr(imported_module, "InferenceSession"):
        warnings.warn(
            "onnxruntime is already imported, and the modules that imported it keep it."
            " Call install_as_onnxruntime() before importing them.",
            RuntimeWarning,
            stacklevel=2,
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    for name in _TARGET_MODULES:
        sys.modules[name] = alias = _AliasModule(name)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, alias)
    vars(sys.modules["onnxruntime"])["__version__"] = build_and_package_info.__version__


def get_device() -> str:
    """Return "GPU" if an available provider has its own device memory, and otherwise "CPU"."""
    names = provider_registry.get_available_providers()
    tiers = (tier for name in names for tier in provider_registry.create_tiers(name, {}, Settings()))
    return "GPU" if any(tier.device != HOST for tier in tiers) else "CPU"


def disable_telemetry_events() -> None:
    """Do nothing: Partita has no telemetry."""


def enable_telemetry_events() -> None:
    """Do nothing: Partita has no telemetry."""


def preload_dlls(*_: Any, **__: Any) -> None:
    """Do nothing: each provider loads its libraries on first use."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Do nothing: only the severity determines what is logged."""
