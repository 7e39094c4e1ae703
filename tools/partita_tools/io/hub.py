"""Models on the Hugging Face hub, named as `hf://org/repo/file.onnx`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import Message

from partita import PartitaError
from partita.loading.files import read_proto

SCHEME = "hf://"
_URL_PATTERN = re.compile(r"(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")


def resolve_model_path(model: str) -> Path:
    """Return the model's local path. A model on the hub is first downloaded, with its external data."""
    if not model.startswith(SCHEME):
        return Path(model)
    parts = _URL_PATTERN.fullmatch(model.removeprefix(SCHEME))
    if not parts or not _is_contained_path(parts["file"]):
        raise PartitaError(f"'{model}' is not of the form hf://ORG/REPO[@REVISION]/FILE")
    repo, file = parts["repo"], PurePosixPath(parts["file"])
    path = _download_file(repo, file, parts["revision"])
    # The loader rejects a location outside the model's directory, with its own error.
    for location in filter(_is_contained_path, set(_find_external_files(read_proto(path)[0]))):
        _download_file(repo, file.parent / location, parts["revision"])
    return path


def _is_contained_path(name: str) -> bool:
    path = PurePosixPath(name.replace("\\", "/"))
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _download_file(repo: str, file: PurePosixPath, revision: str | None) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repo, str(file), revision=revision))
    except Exception as error:  # The hub's and the HTTP client's exceptions have no common base class.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise PartitaError(f"cannot download '{file}' from {repo}: {cause}") from error


def _find_external_files(message: Message) -> Iterator[str]:
    """Yield the external data locations of the tensors in initializers, attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for part in [value] if isinstance(value, Message) else value:
                yield from _find_external_files(part)
