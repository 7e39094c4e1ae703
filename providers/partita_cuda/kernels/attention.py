"""Fused attention. The softmax is computed online, so the scores are never stored."""

from dataclasses import dataclass
from pathlib import Path

from partita_compiler.ir.scalars import Accumulator, Read
from partita_compiler.ir.tensors import Attention, get_extent
from partita_cuda.codegen.writer import DimEvaluator, Kernel, SourceWriter

_FEW_QUERIES_SOURCE = Path(__file__).with_name("attention_few_queries.cu").read_text("utf-8")
_TILED_SOURCE = Path(__file__).with_name("attention_tiled.cu").read_text("utf-8")


@dataclass(frozen=True)
class _AttentionKernel(Kernel):
    attention: Attention  # Its first axis is the only batch axis.
    target: Read

    def _write_accessors(self, writer: SourceWriter) -> None:
        attention = self.attention
        b, i, j, d, e = (
            attention.axes[0],
            attention.query_axis,
            attention.key_axis,
            attention.head_dim_axis,
            attention.value_axis,
        )
        writer.define_constants(B=get_extent(b), QUERIES=get_extent(i), KEYS=get_extent(j))
        writer.write_line(f"constexpr int D = {d.extent}, E = {e.extent};")
        writer.write_line("const float LOWEST = -3.402823466e38f;")
        for name, expression, parameters in (
            ("query", attention.query, {b: "b", i: "i", d: "d"}),
            ("key", attention.key, {b: "b", j: "j", d: "d"}),
            ("value", attention.value, {b: "b", j: "j", e: "e"}),
            ("score", attention.score, {b: "b", i: "i", j: "j", Accumulator(): "dot"}),
        ):
            with writer.open_lambda(name, "float", parameters) as body:
                body.write_line(f"return {body.emit_value(expression)};")
        header = "auto epilogue = [&](int b, int i, int e, float sum, float denominator)"
        with writer.open_block(header, {b: "b", i: "i", e: "e"}, "};") as body:
            # A fully masked row's sum is 0, or NaN where a value is not finite.
            guarded = "denominator > 0 ? sum / denominator : denominator == 0 ? sum : 0"
            body.emit_store(self.target, guarded if attention.zeroes_nan else "sum / denominator")


@dataclass(frozen=True)
class FewQueriesKernel(_AttentionKernel):
    """A block for each query, whose warps partition the keys."""

    max_threads = 512

    def get_block_count(self, evaluate_dim: DimEvaluator, multiprocessor_count: int) -> int:
        attention = self.attention
        query_count = evaluate_dim(get_extent(attention.axes[0]) * get_extent(attention.query_axis))
        return min(query_count, 16 * multiprocessor_count)

    def write_body(self, writer: SourceWriter) -> None:
        self._write_accessors(writer)
        writer.write_line(f"constexpr int WARPS = {self.max_threads // 32};")
        writer.write_line(_FEW_QUERIES_SOURCE)


@dataclass(frozen=True)
class TiledAttentionKernel(_AttentionKernel):
    """A block for each 64 queries, which iterates over the keys in tiles of 64."""

    min_blocks_per_multiprocessor = 2

    def get_block_count(self, evaluate_dim: DimEvaluator, multiprocessor_count: int) -> int:
        attention = self.attention
        return evaluate_dim(get_extent(attention.axes[0])) * -(-evaluate_dim(get_extent(attention.query_axis)) // 64)

    def write_body(self, writer: SourceWriter) -> None:
        self._write_accessors(writer)
        writer.write_line(_TILED_SOURCE)
