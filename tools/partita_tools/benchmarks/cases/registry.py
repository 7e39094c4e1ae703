"""The registry of benchmark cases, and generators for their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from partita.ir import dtypes

_OPSET = 21
_ML, _ML_OPSET = "ai.onnx.ml", 3


class Size(NamedTuple):
    """The dimensions of a matrix and of a square image."""

    rows: int
    columns: int
    channels: int
    side: int

    @property
    def matrix(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def image(self) -> tuple[int, int, int, int]:
        return 1, self.channels, self.side, self.side


SIZES = {"small": Size(4, 32, 8, 8), "large": Size(512, 768, 64, 56)}


@dataclass(frozen=True)
class Initializer:
    """An input that is an initializer. Other inputs are fed."""

    array: np.ndarray


class Case:
    """A node's inputs by position, with None for an omitted one, and its attributes by keyword."""

    def __init__(
        self, *inputs: Any, outputs: int = 1, opset: int = 0, is_random: bool = False, **attributes: Any
    ) -> None:
        self.inputs, self.attributes = inputs, attributes
        self.outputs, self.opset, self.is_random = outputs, opset, is_random

    def build_model(self, op_type: str) -> tuple[bytes, dict[str, Any]]:
        """Return the serialized model and its feeds."""
        domain = _ML if onnx.defs.has(op_type, _ML) else ""
        names = ["" if value is None else f"x{index}" for index, value in enumerate(self.inputs)]
        inputs = {name: value for name, value in zip(names, self.inputs, strict=True) if name}
        feeds = {name: value for name, value in inputs.items() if not isinstance(value, Initializer)}
        output_names = [f"y{index}" for index in range(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(op_type, names, output_names, domain=domain, **self.attributes)],
            op_type,
            [helper.make_value_info(name, _get_type_proto(value)) for name, value in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in output_names],
            [numpy_helper.from_array(x.array, name) for name, x in inputs.items() if name not in feeds],
        )
        opsets = {"": _OPSET, _ML: _ML_OPSET} | ({domain: self.opset} if self.opset else {})
        imports = [helper.make_opsetid(*item) for item in opsets.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=10)
        return model.SerializeToString(), feeds


def _get_type_proto(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_get_type_proto(value[0]))
    if isinstance(value, dict):  # From int64 to float.
        values = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, ())
        return helper.make_map_type_proto(onnx.TensorProto.INT64, values)
    return helper.make_tensor_type_proto(dtypes.to_onnx(value.dtype), value.shape)


CASES: dict[str, Callable[[Size], Case]] = {}


def add_case(op_types: str, factory: Callable[[Size], Case]) -> None:
    """Register `factory` for each of the whitespace-separated `op_types`."""
    CASES.update(dict.fromkeys(op_types.split(), factory))


def draw_normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def draw_uniform(*shape: int, low: float = 0.1, high: float = 0.9) -> np.ndarray:
    return np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)


def draw_integers(limit: int, *shape: int, dtype: Any = np.int64, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).integers(limit, size=shape).astype(dtype)


def draw_words(*shape: int) -> np.ndarray:
    return np.char.mod("word%d", draw_integers(100, *shape)).astype(object)


def draw_weights(*shape: int, seed: int = 1) -> Initializer:
    """Draw weights, scaled so that sums over all axes but the first stay near 1."""
    return Initializer(draw_normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:]))))


def make_constant(value: Any, dtype: Any = np.int64) -> Initializer:
    return Initializer(np.array(value, dtype))
