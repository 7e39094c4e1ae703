"""Read a ModelProto, and diagnose a file that is not one."""

import os
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from partita.errors import InvalidArgument, InvalidProtobuf, NoSuchFile
from partita.utils.signals import reraise_signal_exception

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto

LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {
    LFS_POINTER: "a Git LFS pointer; run `git lfs pull` to fetch the real file",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export it to ONNX first",
    b"<": "HTML or XML, perhaps a web page saved in place of the download",
}


def read_proto(source: ModelSource) -> tuple[onnx.ModelProto, Path | None, int]:
    """Return a private copy of the model, its path if it has one, and the number of bytes parsed."""
    if isinstance(source, onnx.ModelProto):
        copy = onnx.ModelProto()
        copy.CopyFrom(source)
        return copy, None, 0
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        return _parse_model(data, "the model's data"), None, len(data)
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise InvalidArgument(f"the model has type {kind}; expected a path, bytes or an onnx.ModelProto")
    path = Path(source)
    try:
        data = path.read_bytes()
    except FileNotFoundError as error:
        reraise_signal_exception(error)
        raise NoSuchFile(f"model file '{path}' does not exist") from None
    except OSError as error:
        reraise_signal_exception(error)
        cause = "it is a directory" if path.is_dir() else error.strerror
        raise InvalidArgument(f"cannot read model file '{path}': {cause}") from None
    return _parse_model(data, f"'{path}'"), path, len(data)


def detect_other_format(header: bytes) -> str | None:
    return next((text for magic, text in _OTHER_FORMATS.items() if header.startswith(magic)), None)


def is_complete(proto: onnx.ModelProto) -> bool:
    """Detect truncation between the graph and the opset imports that follow it, which still parses."""
    return proto.HasField("graph") and bool(proto.opset_import or proto.ir_version < 3)


def _parse_model(data: bytes, subject: str) -> onnx.ModelProto:
    if not data:
        raise InvalidProtobuf(f"{subject} is empty")
    # Serializers write the IR version, field 1, first.
    starts_like_onnx = data[0] == 0x08 and (len(data) < 2 or 0 < data[1] < 64)
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError:
        proto = None
    if proto and is_complete(proto):
        return proto
    if starts_like_onnx:
        raise InvalidProtobuf(
            f"{subject} starts like an ONNX model but is truncated or damaged ({len(data)} bytes);"
            " download or export it again"
        )
    other_format = detect_other_format(data)
    raise InvalidProtobuf(f"{subject} is not an ONNX model" + (f": it is {other_format}" if other_format else ""))
