"""onnxruntime's exception names. Other attributes are forwarded to the top-level package."""

from typing import Any

import partita
from partita import errors

Fail = errors.PartitaError
EPFail = EngineError = errors.ProviderError
InvalidArgument = errors.InvalidArgument
InvalidGraph = errors.InvalidGraph
InvalidProtobuf = NoModel = errors.InvalidProtobuf
NoSuchFile = NotFound = errors.NoSuchFile
NotImplemented = errors.UnsupportedNode
RuntimeException = errors.NodeFailed


def __getattr__(name: str) -> Any:
    if name not in partita.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(partita, name)
