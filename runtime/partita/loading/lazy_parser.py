"""Parse a model file, but defer reading the data of its large initializers.

Protobuf can only parse a whole message, which would hold two copies of the weights in memory.
"""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from partita.loading.files import ModelSource, is_complete
from partita.utils.signals import suppress_errors

_MIN_DEFERRED_BYTES = 1 << 16
_LOCATION_PREFIX = "\0deferred"  # No file name contains a null byte.
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # Protobuf's wire types.
_MAX_HEADER_BYTES = 20


class _Field(NamedTuple):
    start: int  # The offset of its tag.
    payload_start: int
    end: int


class LazyModelParser:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self._file, self.size = path, file, os.fstat(file.fileno()).st_size
        self._deferred_fields: dict[str, _Field] = {}
        root = _Field(0, 0, self.size)
        graphs = self._find_fields(root, ModelProto.GRAPH_FIELD_NUMBER)
        self.proto = ModelProto.FromString(self._read_payload(root, excluded=graphs))
        for graph in graphs:
            tensors = self._find_fields(graph, GraphProto.INITIALIZER_FIELD_NUMBER)
            self.proto.graph.MergeFromString(self._read_payload(graph, excluded=tensors))
            for tensor in tensors:
                self._parse_tensor(tensor, self.proto.graph.initializer.add())

    def read_raw_data(self, tensor: TensorProto) -> bytes | None:
        """Return the raw data of `tensor` if it was deferred. Such a tensor is marked as external."""
        field = self._deferred_fields.get(tensor.external_data[0].value) if tensor.external_data else None
        return field and self._read_payload(field)

    def _parse_tensor(self, field: _Field, tensor: TensorProto) -> None:
        is_large = field.end - field.payload_start >= _MIN_DEFERRED_BYTES
        data = self._find_fields(field, TensorProto.RAW_DATA_FIELD_NUMBER) if is_large else []
        tensor.MergeFromString(self._read_payload(field, excluded=data))
        is_external = tensor.data_location == TensorProto.EXTERNAL
        ignores_data = is_external or tensor.data_type == TensorProto.STRING
        if data and not ignores_data and not tensor.HasField("segment"):
            self._deferred_fields[location := f"{_LOCATION_PREFIX}{field.start}"] = data[-1]
            tensor.data_location = TensorProto.EXTERNAL
            tensor.ClearField("external_data")
            tensor.external_data.add(key="location", value=location)

    def _find_fields(self, message: _Field, field_number: int) -> list[_Field]:
        fields, start = [], message.payload_start
        while start < message.end:
            self._file.seek(start)
            header = self._file.read(_MAX_HEADER_BYTES)
            tag, header_size = _decode_varint(header, 0)
            if (wire_type := tag & 7) in (_VARINT, _BYTES):
                value, header_size = _decode_varint(header, header_size)
                end = start + header_size + (value if wire_type == _BYTES else 0)
            else:
                end = start + header_size + _FIXED_SIZES[wire_type]
            if end > message.end or not tag >> 3:
                raise DecodeError
            if tag == field_number << 3 | _BYTES:
                fields.append(_Field(start, start + header_size, end))
            start = end
        return fields

    def _read_payload(self, field: _Field, excluded: Sequence[_Field] = ()) -> bytes:
        starts = [field.payload_start, *(item.end for item in excluded)]
        ends = [*(item.start for item in excluded), field.end]
        parts = []
        for start, end in zip(starts, ends, strict=True):
            self._file.seek(start)
            parts.append(self._file.read(end - start))
        return b"".join(parts)


def _decode_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the varint at `offset`, and the offset after it."""
    value = shift = 0
    while (byte := data[offset]) > 0x7F:
        value, shift, offset = value | (byte & 0x7F) << shift, shift + 7, offset + 1
    return value | byte << shift, offset + 1


@contextlib.contextmanager
def open_lazy_parser(source: ModelSource) -> Iterator[LazyModelParser | None]:
    """Yield a parser, or None unless `source` is a valid model in a regular file. `read_proto` handles the rest."""
    with contextlib.ExitStack() as stack:
        parser = None
        # A path with a null byte raises ValueError.
        with suppress_errors(OSError, LookupError, ValueError, DecodeError):
            if isinstance(source, str | os.PathLike) and stat.S_ISREG(os.stat(source).st_mode):
                parser = LazyModelParser(Path(source), stack.enter_context(open(source, "rb")))
        yield parser if parser and is_complete(parser.proto) else None
