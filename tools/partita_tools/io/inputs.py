"""Feeds for a model: read from NumPy files, or generated."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from partita import InvalidArgument, NodeArg
from partita.ir import dtypes
from partita_tools.io import console


def print_generated_shapes(generated: Mapping[str, list[int]]) -> None:
    for name, shape in generated.items():
        console.print_note(f"Generated {name}: {shape}")


def get_input_paths(input_files: Sequence[str] | None) -> list[Path]:
    return [parse_input_argument(argument)[1] for argument in input_files or ()]


def parse_input_argument(argument: str) -> tuple[str | None, Path]:
    """Parse `FILE` or `NAME=FILE` into the input's name, if any, and the path."""
    name, separator, file = argument.partition("=")
    return (name, Path(file)) if separator and not Path(argument).exists() else (None, Path(argument))


def read_feeds(input_files: Sequence[str], inputs: Sequence[NodeArg]) -> dict[str, np.ndarray]:
    feeds: dict[str, np.ndarray] = {}
    for name, path in map(parse_input_argument, input_files):
        arrays = _load_arrays(path)
        if isinstance(arrays, np.ndarray):
            arrays = {name or _get_single_input_name(path, inputs): arrays}
        elif name:
            raise InvalidArgument(f"'{path}' contains named arrays, so omit '{name}='")
        if repeated := arrays.keys() & feeds.keys():
            raise InvalidArgument(f"input '{min(repeated)}' is given twice")
        feeds |= arrays
    return feeds


def _load_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InvalidArgument(f"'{path}' is not a complete .npy or .npz file without pickled objects") from error


def _get_single_input_name(path: Path, inputs: Sequence[NodeArg]) -> str:
    names = [arg.name for arg in inputs]
    if len(names) != 1:
        raise InvalidArgument(f"specify which of {names} the file is for: --input NAME={path}")
    return names[0]


def resolve_shape(arg: NodeArg, sizes: Mapping[str, int]) -> list[int]:
    """Return the declared shape, with 1 for a free dimension that is not in `sizes`."""
    return [dim if isinstance(dim, int) else sizes.get(dim or "", 1) for dim in arg.shape]


def generate_feeds(
    inputs: Sequence[NodeArg], provided: Mapping[str, np.ndarray], sizes: Mapping[str, int], seed: int
) -> dict[str, np.ndarray]:
    """Generate the inputs that are not in `provided`, with named dimensions that match those that are."""
    implied = {
        dim: size
        for arg in inputs
        if arg.name in provided
        for dim, size in zip(arg.shape, provided[arg.name].shape, strict=False)
        if isinstance(dim, str)
    }
    rng = np.random.default_rng(seed)
    return {
        arg.name: _generate_array(arg, resolve_shape(arg, {**implied, **sizes}), rng)
        for arg in inputs
        if arg.name not in provided and not arg.type.startswith("optional")
    }


def _generate_array(arg: NodeArg, shape: list[int], rng: np.random.Generator) -> np.ndarray:
    if not arg.proto.tensor_type.elem_type:
        raise InvalidArgument(f"cannot generate input '{arg.name}', which is {arg.type}")
    dtype, name = dtypes.from_onnx(arg.proto.tensor_type.elem_type), arg.name.lower()
    try:
        if dtype == dtypes.STRING:
            return np.full(shape, "text", dtype)
        if "mask" in name:
            return np.ones(shape, dtype)
        if "float" in dtype.name:
            return rng.standard_normal(shape).astype(dtype)
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype)
        if dtype == dtypes.BOOL or "type" in name or "segment" in name:
            return np.zeros(shape, dtype)
        if "len" in name:
            return np.ones(shape, dtype)
        # The vocabulary size is unknown, but ids 0 and 1 are always valid.
        return rng.integers(0, 2, shape).astype(dtype)
    except ValueError as error:
        raise InvalidArgument(f"cannot generate '{arg.name}' of shape {shape}: {error}") from None
