"""Cast and CastLike.

A program stores int64 as int32. `reduce_argmax` therefore already has the dtype of a following Cast to int32, and that
Cast adds no operation, even if the indices have other consumers.
"""

from partita.ir import dtypes
from partita.ir.graph import Node
from partita_coreml.builders.interface import builder, find_builder
from partita_coreml.builders.reductions import ARG_REDUCTIONS
from partita_coreml.mil import Mil, Var
from partita_coreml.tensor_types import ALL_DTYPES, FLOATS


def _check_cast(node: Node) -> str | None:
    source, result = node.reads[0], node.outputs[0]
    if source.dtype in FLOATS and result.dtype == dtypes.INT64:
        return "a float may not fit in int32, and Core ML has no int64"
    producer = source.producer
    if producer and producer.operator in ARG_REDUCTIONS and result.dtype == dtypes.INT32:
        producer_builder = find_builder(producer)
        if producer_builder and (reason := producer_builder.get_refusal(producer)):
            return f"it is fused with its {producer.op_type}, which is refused: {reason}"
    return None


@builder("Cast", since=6, dtypes=ALL_DTYPES, check=_check_cast, limits="no float to int64")
def cast(mil: Mil, x: Var, *, to: int, saturate: int = 1, round_mode: str = "up") -> Var:
    # Every result is cast to its storage dtype, which can be float32 for float16, so round explicitly.
    return mil.cast(x, dtypes.FLOAT16) if dtypes.from_onnx(to) == dtypes.FLOAT16 else x


def _check_cast_like(node: Node) -> str | None:
    if node.outputs[0].dtype == dtypes.FLOAT16 != node.reads[0].dtype:
        return "only Cast rounds to float16"
    return _check_cast(node)


@builder(
    "CastLike",
    since=15,
    dtypes=ALL_DTYPES,
    skips_empty=True,
    check=_check_cast_like,
    limits="no float to int64; nothing to float16",
)
def cast_like(mil: Mil, x: Var, like: Var, *, saturate: int = 1, round_mode: str = "up") -> Var:
    return x  # Every result is cast to its output's storage dtype.
