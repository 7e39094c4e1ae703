"""Summarize and save a model's results."""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from partita import InvalidArgument, SparseTensor
from partita.ir import dtypes

_PREVIEW_LENGTH = 5  # Leading elements in a summary.


def summarize_value(name: str, value: Any) -> dict[str, Any]:
    """Return a JSON-serializable summary. The minimum, mean and maximum are those of the finite elements."""
    if isinstance(value, SparseTensor):
        summary = summarize_value(name, value.values())
        return summary | {"dtype": f"sparse {summary['dtype']}", "shape": value.dense_shape()}
    if not isinstance(value, np.ndarray):
        kind = "none" if value is None else "map" if isinstance(value, dict) else "sequence"
        return {"name": name, "dtype": kind, "shape": [len(value or ())], "first": []}
    flat = _to_native_dtype(value).ravel()
    summary = {"name": name, "dtype": dtypes.get_name(value.dtype), "shape": list(value.shape)}
    summary["first"] = list(map(_to_json_element, flat[:_PREVIEW_LENGTH].tolist()))
    if flat.dtype.kind in "biuf":
        finite = flat[np.isfinite(flat)]
        summary["non_finite"] = flat.size - finite.size
        if finite.size:
            mean = (finite.astype(np.float64) / finite.size).sum()  # Dividing first avoids overflow.
            summary |= {"min": finite.min().item(), "mean": mean, "max": finite.max().item()}
    return summary


def _to_json_element(element: object) -> object:
    is_nonfinite = isinstance(element, float) and not math.isfinite(element)
    return str(element) if is_nonfinite or isinstance(element, complex) else element


def _to_native_dtype(array: np.ndarray) -> np.ndarray:
    """Convert to a dtype that plain NumPy reads back without pickle."""
    if array.dtype == dtypes.STRING:
        return array.astype(str)
    if array.dtype.type.__module__ == "ml_dtypes":
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array


def save_outputs(path: Path, results: Mapping[str, Any]) -> None:
    """Write an .npz file. A sequence's elements are saved as NAME.0, NAME.1 and so on."""
    arrays = {}
    for name, value in results.items():
        is_sequence = isinstance(value, list)
        for index, item in enumerate(value if is_sequence else [value]):
            if not isinstance(item, np.ndarray):
                raise InvalidArgument(f"output '{name}' holds a {type(item).__name__}; .npz stores only dense tensors")
            arrays[f"{name}.{index}" if is_sequence else name] = _to_native_dtype(item)
    # np.savez takes names as keywords, and would mistake an output called `file` for its own.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
