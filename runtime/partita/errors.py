"""Every error and warning that Partita raises."""


class PartitaError(Exception):
    """The base class of all Partita errors."""


class NoSuchFile(PartitaError, FileNotFoundError):
    """A model or its external data is not on disk."""


class InvalidProtobuf(PartitaError):
    """The bytes are truncated, or are not an ONNX model."""


class InvalidGraph(PartitaError):
    """The model parses, but violates the ONNX specification or one of Partita's limits."""


class InvalidArgument(PartitaError, ValueError):
    """An input, name or option is invalid."""


class UnsupportedNode(PartitaError):
    """No enabled provider supports a node."""


class NodeFailed(PartitaError):
    """A node could not compute its result from its inputs."""


class ProviderError(PartitaError):
    """A provider is unavailable or has failed."""


class Terminated(PartitaError):
    """A run was stopped through `RunOptions.terminate`."""


class FallbackWarning(UserWarning):
    """Nodes run on a slower provider than the requested one."""
