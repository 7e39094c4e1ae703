"""Data movement, string, sequence, optional and control flow operators."""

import numpy as np
import onnx.parser
from onnx import GraphProto

from partita_tools.benchmarks.cases.registry import (
    Case,
    Size,
    add_case,
    draw_integers,
    draw_normal,
    draw_words,
    make_constant,
)

add_case(
    "EyeLike Flatten Shape Size Transpose Trilu Optional OptionalGetElement OptionalHasElement",
    lambda s: Case(draw_normal(*s.matrix)),
)
add_case("Reshape", lambda s: Case(draw_normal(*s.matrix), make_constant([-1, 16])))
add_case("Squeeze Unsqueeze", lambda s: Case(draw_normal(1, *s.matrix), make_constant([0])))
add_case("Expand", lambda s: Case(draw_normal(s.columns), make_constant(s.matrix)))
add_case("Tile", lambda s: Case(draw_normal(*s.matrix), make_constant([2, 2])))
add_case("Slice", lambda s: Case(draw_normal(*s.matrix), make_constant([1, 8]), make_constant([-1, -8])))
add_case("Split", lambda s: Case(draw_normal(*s.matrix), axis=1, num_outputs=2, outputs=2))
add_case("Concat", lambda s: Case(draw_normal(*s.matrix), draw_normal(*s.matrix, seed=1), axis=1))
add_case("Pad", lambda s: Case(draw_normal(*s.image), make_constant([0, 0, 1, 1] * 2)))
add_case("CenterCropPad", lambda s: Case(draw_normal(*s.matrix), make_constant([s.rows + 2, s.columns - 8])))
add_case("DepthToSpace SpaceToDepth", lambda s: Case(draw_normal(*s.image), blocksize=2))
add_case("ReverseSequence", lambda s: Case(draw_normal(*s.matrix), draw_integers(s.rows, s.columns) + 1))
add_case("ConstantOfShape", lambda s: Case(np.array(s.matrix)))
add_case("Range", lambda s: Case(make_constant(0), np.array(s.rows * s.columns), make_constant(1)))
add_case(
    "OneHot", lambda s: Case(draw_integers(s.columns, s.rows), make_constant(s.columns), make_constant([0, 1], "f4"))
)

add_case("Gather", lambda s: Case(draw_normal(*s.matrix), draw_integers(s.rows, s.rows)))
add_case("GatherElements", lambda s: Case(draw_normal(*s.matrix), draw_integers(s.rows, *s.matrix)))
add_case("GatherND", lambda s: Case(draw_normal(*s.matrix), draw_integers(s.rows, s.rows, 1)))
add_case("Compress", lambda s: Case(draw_normal(*s.matrix), draw_normal(s.rows) > 0, axis=0))
add_case("NonZero", lambda s: Case(draw_normal(*s.matrix) > 0))
add_case("Unique", lambda s: Case(draw_integers(s.columns, s.rows * 64), outputs=4))


def _create_scatter_case(s: Size, opset: int = 0) -> Case:
    indices = draw_normal(*s.matrix, seed=1).argsort(0)[: s.rows // 2]  # No duplicates.
    return Case(draw_normal(*s.matrix), indices, draw_normal(*indices.shape), opset=opset)


add_case("ScatterElements", _create_scatter_case)
add_case("Scatter", lambda s: _create_scatter_case(s, opset=10))
add_case(
    "ScatterND",
    lambda s: Case(draw_normal(*s.matrix), np.arange(0, s.rows, 2)[:, None], draw_normal(s.rows // 2, s.columns)),
)
add_case(
    "TensorScatter", lambda s: Case(draw_normal(1, 8, s.rows, 64), draw_normal(1, 8, 1, 64), np.array([2]), opset=24)
)

add_case("StringConcat", lambda s: Case(draw_words(s.rows, 8), draw_words(s.rows, 8)))
add_case("StringSplit", lambda s: Case(draw_words(s.rows, 8), delimiter="r", outputs=2))
add_case("RegexFullMatch", lambda s: Case(draw_words(s.rows, 8), pattern=r"\w+[0-4]"))
add_case(
    "StringNormalizer",
    lambda s: Case(draw_words(s.rows * 8), case_change_action="UPPER", stopwords=["word1"], locale="C"),
)
add_case(
    "TfIdfVectorizer",
    lambda s: Case(
        draw_integers(s.columns, s.rows, 32),
        mode="TF",
        min_gram_length=1,
        max_gram_length=1,
        max_skip_count=0,
        ngram_counts=[0],
        ngram_indexes=list(range(s.columns)),
        pool_int64s=list(range(s.columns)),
    ),
)


def _draw_sequence(s: Size) -> list[np.ndarray]:
    return [draw_normal(s.rows, s.columns // 4, seed=seed) for seed in range(4)]


add_case("SequenceEmpty", lambda s: Case())
add_case("SequenceConstruct", lambda s: Case(*_draw_sequence(s)))
add_case("SequenceErase SequenceLength", lambda s: Case(_draw_sequence(s)))
add_case("SequenceAt", lambda s: Case(_draw_sequence(s), make_constant(1)))
add_case("SequenceInsert", lambda s: Case(_draw_sequence(s), _draw_sequence(s)[0]))
add_case("ConcatFromSequence", lambda s: Case(_draw_sequence(s), axis=0))
add_case("SplitToSequence", lambda s: Case(draw_normal(*s.matrix), make_constant(s.rows // 4)))


def _parse_body(signature: str, nodes: str) -> GraphProto:
    return onnx.parser.parse_graph(f"body {signature} {{ {nodes} }}")


def _create_if_case(s: Size) -> Case:
    def parse_branch(op_type: str) -> GraphProto:
        fill = "mask = Cast<to=1>(x0) full = Expand(mask, shape)"
        shape = f"shape = Constant<value_ints={list(s.matrix)}>()"
        return _parse_body("() => (float[?,?] r)", f"{shape} {fill} r = {op_type}(full)")

    return Case(np.array(True), then_branch=parse_branch("Neg"), else_branch=parse_branch("Abs"))


add_case("If", _create_if_case)
add_case(
    "Loop",
    lambda s: Case(
        *(np.array(s.rows), make_constant(True, bool), draw_normal(s.columns)),
        body=_parse_body("(int64 i, bool go, float[?] a) => (bool on, float[?] b)", "on = Identity(go) b = Neg(a)"),
    ),
)
add_case(
    "Scan",
    lambda s: Case(
        *(draw_normal(s.columns), draw_normal(*s.matrix)),
        body=_parse_body("(float[?] a, float[?] row) => (float[?] b)", "b = Add(a, row)"),
        num_scan_inputs=1,
    ),
)
add_case(
    "SequenceMap", lambda s: Case(_draw_sequence(s), body=_parse_body("(float[?,?] a) => (float[?,?] b)", "b = Neg(a)"))
)
