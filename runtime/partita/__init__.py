"""Partita: an ONNX runtime that compiles models and reports the placement of every node."""

import importlib
from typing import TYPE_CHECKING, Any

from partita.api.operator_support import supported_ops
from partita.api.ort_value import OrtValue
from partita.api.pickle_migration import register_stored_modules
from partita.api.run_options import RunOptions
from partita.errors import (
    FallbackWarning,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NodeFailed,
    NoSuchFile,
    PartitaError,
    ProviderError,
    Terminated,
    UnsupportedNode,
)
from partita.loading.metadata import ModelMetadata, NodeArg
from partita.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, SessionOptions
from partita.planning.placement import NodePlacement
from partita.provider import OpSupport
from partita.provider_registry import get_all_providers, get_available_providers, provider_status
from partita.session import InferenceSession
from partita.sparse.layouts import OrtSparseFormat
from partita.sparse.tensor import SparseTensor
from partita.utils.locks import defer_fork
from partita.utils.logs import set_default_logger_severity
from partita.version import __version__

if TYPE_CHECKING:
    from partita import ops
    from partita.api.io_binding import IOBinding
    from partita.api.offline_planning import plan_placement
    from partita.api.onnxruntime_alias import (
        disable_telemetry_events,
        enable_telemetry_events,
        get_device,
        install_as_onnxruntime,
        preload_dlls,
        set_default_logger_verbosity,
    )
    from partita.custom_ops.definition import custom_op
    from partita.eager.bound_op import create_op

# The module of each export that is imported on first use, to keep `import partita` fast.
_LAZY_EXPORTS = {
    "IOBinding": "api.io_binding",
    "plan_placement": "api.offline_planning",
    "capi": "capi",
    "create_op": "eager.bound_op",
    "custom_op": "custom_ops.definition",
    "ops": "ops",
    "disable_telemetry_events": "api.onnxruntime_alias",
    "enable_telemetry_events": "api.onnxruntime_alias",
    "get_device": "api.onnxruntime_alias",
    "install_as_onnxruntime": "api.onnxruntime_alias",
    "preload_dlls": "api.onnxruntime_alias",
    "set_default_logger_verbosity": "api.onnxruntime_alias",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'partita' has no attribute {name!r}")
    with defer_fork():
        module = importlib.import_module(f"partita.{_LAZY_EXPORTS[name]}")
    return globals().setdefault(name, module if name == _LAZY_EXPORTS[name] else getattr(module, name))


register_stored_modules()

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "FallbackWarning",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "NodeFailed",
    "NodePlacement",
    "OpSupport",
    "OrtSparseFormat",
    "OrtValue",
    "PartitaError",
    "ProviderError",
    "RunOptions",
    "SessionOptions",
    "SparseTensor",
    "Terminated",
    "UnsupportedNode",
    "__version__",
    "capi",
    "create_op",
    "custom_op",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install_as_onnxruntime",
    "ops",
    "plan_placement",
    "preload_dlls",
    "provider_status",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "supported_ops",
]
