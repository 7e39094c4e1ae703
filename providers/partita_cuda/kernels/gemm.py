"""Generated GEMM and convolution kernels, with fused epilogues.

They run the GEMMs that are too small to amortize the two or three launches of a library call, and those whose operands
no library can address.
"""

from dataclasses import dataclass
from pathlib import Path

from partita.ir import dims
from partita.ir.dims import Symbol
from partita.ir.dtypes import FLOAT32
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.kernel_ops import Store
from partita_compiler.ir.scalars import Accumulator, Apply, Branch, Literal, Read, Rewriter, Scalar
from partita_compiler.ir.tensors import get_extent
from partita_cuda.codegen.primitives import format_cast
from partita_cuda.codegen.writer import DimEvaluator, Kernel, SourceWriter

# With split-K, the workspace holds a counter for each tile, followed by each block's partial sums.
MAX_SPLIT_K_BLOCKS = 1024
WORKSPACE_BYTES = MAX_SPLIT_K_BLOCKS * (1 + 64 * 64) * 4
_SKINNY_SOURCE = Path(__file__).with_name("gemm_skinny.cu").read_text("utf-8")
_TILED_SOURCE = Path(__file__).with_name("gemm_tiled.cu").read_text("utf-8")


@dataclass(frozen=True)
class FlatGemm:
    """A GEMM with guarded axis of each kind."""

    batch: Symbol
    row: Symbol
    column: Symbol
    reduction: Symbol
    left: Scalar
    right: Scalar
    store: Store

    def write_accessors(self, writer: SourceWriter) -> None:
        """Write the lambdas `epilogue`, `left` and `right`. The last two load four elements along K, zero-padded."""
        batch, row, column, k_axis = self.batch, self.row, self.column, self.reduction
        writer.define_constants(B=get_extent(batch), M=get_extent(row), N=get_extent(column), K=get_extent(k_axis))
        for name, axis, operand in (("left", row, self.left), ("right", column, self.right)):
            quad, lane = Symbol(extent=dims.ceil_divide(get_extent(k_axis), 4)), Symbol(extent=4)
            vectorized = Rewriter({k_axis: 4 * quad.dim + lane.dim})(operand)
            with writer.open_lambda(name, "float4", {batch: "b", axis: "i", quad: "q"}) as body:
                body.write_line("float4 result = make_float4(0, 0, 0, 0);")
                if get_extent(k_axis) % 4 == 0 and _is_aligned_vector(vectorized, lane):
                    with body.open_block("if (4 * q < K)", {lane: "0"}) as guarded:
                        _write_vector_load(guarded, vectorized)
                else:
                    for index, field in enumerate("xyzw"):
                        with body.open_block(f"if (4 * q + {index} < K)", {k_axis: f"(4 * q + {index})"}) as guarded:
                            guarded.write_line(f"result.{field} = {guarded.emit_value(operand)};")
                body.write_line("return result;")
        with writer.open_lambda("epilogue", "void", {batch: "b", row: "m", column: "n", Accumulator(): "sum"}) as body:
            body.emit_store(self.store.target, body.emit_value(self.store.value))


def _is_aligned_vector(value: Scalar, lane: Symbol) -> bool:
    match value:
        case Branch(test, then, Literal(value=0)):
            return lane not in dims.get_symbols(test) and _is_aligned_vector(then, lane)
        case Apply("cast", (Read() as read,)) if read.dtype.name in ("float16", "bfloat16"):
            return _is_aligned_vector(read, lane)
        case Read(_, address) if dims.get_coefficient(address, lane) == 1:
            return all(coefficient % 4 == 0 for coefficient in dims.get_terms(address - lane.dim).values())
    return False


def _write_vector_load(writer: SourceWriter, value: Scalar) -> None:
    match value:
        case Branch(test, then):
            with writer.open_block(f"if ({writer.emit_index(test)} >= 0)") as guarded:
                _write_vector_load(guarded, then)
        case Apply(_, (Read() as read,)):
            vector = writer.define_variable("ushort4", f"__ldg((const ushort4*){writer.emit_pointer(read)})")
            fields = (format_cast(f"{vector}.{field}", read.dtype, FLOAT32) for field in "xyzw")
            writer.write_line(f"result = make_float4({', '.join(fields)});")
        case Read():
            writer.write_line(f"result = __ldg((const float4*){writer.emit_pointer(value)});")


@dataclass(frozen=True)
class SkinnyGemmKernel(Kernel):
    """A warp for each column and group of rows. It streams the right operand at memory bandwidth."""

    gemm: FlatGemm
    rows_per_warp: int

    max_threads = 128
    min_blocks_per_multiprocessor = 4

    def get_block_count(self, evaluate_dim: DimEvaluator, multiprocessor_count: int) -> int:
        gemm = self.gemm
        groups = -(-evaluate_dim(get_extent(gemm.row)) // self.rows_per_warp)
        warps = evaluate_dim(get_extent(gemm.batch) * get_extent(gemm.column)) * groups
        return min(-(-warps * 32 // self.max_threads), 64 * multiprocessor_count)

    def write_body(self, writer: SourceWriter) -> None:
        self.gemm.write_accessors(writer)
        writer.write_line(f"constexpr int ROWS = {self.rows_per_warp}, WARPS = {self.max_threads // 32};")
        writer.write_line(_SKINNY_SOURCE)


@dataclass(frozen=True)
class TiledGemmKernel(Kernel):
    """A block for each tile. With a `workspace`, surplus blocks split the K axis of a 64x64 tile."""

    gemm: FlatGemm
    tile_shape: tuple[int, int]
    workspace: Buffer | None = None
    min_blocks_per_multiprocessor = 2

    def count_tiles(self, evaluate_dim: DimEvaluator) -> int:
        gemm = self.gemm
        batches, rows, columns = (evaluate_dim(get_extent(a)) for a in (gemm.batch, gemm.row, gemm.column))
        return batches * -(-rows // self.tile_shape[0]) * -(-columns // self.tile_shape[1])

    def get_block_count(self, evaluate_dim: DimEvaluator, multiprocessor_count: int) -> int:
        tiles, resident_blocks = self.count_tiles(evaluate_dim), min(2 * multiprocessor_count, MAX_SPLIT_K_BLOCKS)
        if self.workspace is None:
            return tiles
        return min(max(tiles, min(resident_blocks, 16 * tiles)), MAX_SPLIT_K_BLOCKS)

    def write_body(self, writer: SourceWriter) -> None:
        self.gemm.write_accessors(writer)
        writer.write_line(f"constexpr int TILE_M = {self.tile_shape[0]}, TILE_N = {self.tile_shape[1]};")
        writer.write_line(f"constexpr int SPLIT_K = {int(bool(self.workspace))}, COUNTERS = {MAX_SPLIT_K_BLOCKS};")
        workspace = writer.emit_pointer(Read(self.workspace, 0)) if self.workspace else "0"
        writer.write_line(f"float* workspace = {workspace};")
        writer.write_line(_TILED_SOURCE)
