"""The microkernel registry selects by dtype and CPU features, and one class is enough to extend it."""

from dataclasses import replace

import numpy as np
import pytest

from partita.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32
from partita_cpu.codegen import jit
from partita_cpu.codegen.builder import FunctionBuilder, ModuleBuilder
from partita_cpu.codegen.target import NEON, Target, get_host_target
from partita_cpu.kernels.microkernels import base, library
from partita_cpu.kernels.microkernels.base import DenseMicrokernel, register_microkernel
from partita_cpu.kernels.microkernels.int8 import INT8, UINT8
from partita_cpu.kernels.microkernels.nbits import NBITS_DTYPES, NBitsMicrokernel
from partita_cpu.kernels.microkernels.packing import pack_panels
from partita_cpu.kernels.microkernels.paired import PairedMicrokernel
from tests.support.cpu.compiled import assert_matches_numpy
from tests.support.graphs import GraphBuilder
from tests.support.lowering import generate_integers
from tests.support.nodes import make_normal

AVX2 = Target("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c", lanes=8, registers=16)
ZEN5 = Target(AVX2.triple, "znver5", "+avx512vl,+avx512vnni,+avx512bf16", lanes=16, registers=32)
DOTPROD = replace(NEON, features="+neon,+dotprod,+bf16")


@pytest.mark.parametrize(
    ("family", "target", "left_dtype", "right_dtype", "expected"),
    [
        (DenseMicrokernel, NEON, FLOAT32, FLOAT16, "FmaMicrokernel"),
        (DenseMicrokernel, ZEN5, FLOAT32, FLOAT32, "FmaMicrokernel"),
        (DenseMicrokernel, AVX2, UINT8, INT8, "PmaddwdMicrokernel"),
        (DenseMicrokernel, ZEN5, UINT8, INT8, "VnniMicrokernel"),
        (DenseMicrokernel, DOTPROD, INT8, INT8, "SdotMicrokernel"),
        (DenseMicrokernel, NEON, INT8, INT8, None),
        (DenseMicrokernel, ZEN5, BFLOAT16, BFLOAT16, "Bfloat16DotMicrokernel"),
        (DenseMicrokernel, AVX2, BFLOAT16, BFLOAT16, None),
        (PairedMicrokernel, ZEN5, FLOAT32, FLOAT32, "PairedMicrokernel"),
        (PairedMicrokernel, AVX2, FLOAT32, FLOAT32, None),
        (NBitsMicrokernel, AVX2, INT8, NBITS_DTYPES[8], "NBitsInt8Microkernel"),
        (NBitsMicrokernel, DOTPROD, INT8, NBITS_DTYPES[4], "NBitsInt8Microkernel"),
        (NBitsMicrokernel, DOTPROD, INT8, NBITS_DTYPES[8], None),
    ],
)
def test_selection_by_dtypes_and_features(family, target, left_dtype, right_dtype, expected):
    entry = family.find_entry(target, left_dtype, right_dtype)
    assert (entry and type(entry).__name__) == expected


def test_missing_entry_error_names_dtypes_and_cpu():
    with pytest.raises(LookupError, match="bfloat16 by bfloat16 on CPU 'haswell'"):
        DenseMicrokernel.get_entry(AVX2, BFLOAT16, BFLOAT16)


@pytest.mark.parametrize(
    ("target", "left_dtype", "right_dtype"),
    [(DOTPROD, INT8, INT8), (DOTPROD, BFLOAT16, BFLOAT16), (ZEN5, UINT8, INT8), (ZEN5, BFLOAT16, BFLOAT16)],
)
def test_dot_product_libraries_cross_compile(target, left_dtype, right_dtype):
    microkernel = DenseMicrokernel.get_entry(target, left_dtype, right_dtype)
    assert jit.compile_object(library.build_library(target, microkernel))


def test_nbits_int8_uses_sdot_on_arm():
    builder = FunctionBuilder(ModuleBuilder(DOTPROD), "multiply", 0)
    words = builder.to_value(1, INT32).splat(DOTPROD.lanes)
    NBitsMicrokernel.get_entry(DOTPROD, INT8, NBITS_DTYPES[4]).multiply_add(words, words, words)
    assert "aarch64.neon.sdot" in str(builder.module)


class WidePanelMicrokernel(DenseMicrokernel):
    """Packs weights as int32, so that each step of four left values reads four panel rows."""

    priority = 100

    def pack_weights(self, matrix, width):
        return pack_panels(matrix, width, INT32)

    def count_panel_words(self, step_count, width):
        return step_count * width * 4

    def load_panel_row(self, row, vector_count):
        vectors = super().load_panel_row(row, 4 * vector_count)
        return [vectors[index::vector_count] for index in range(vector_count)]

    def broadcast_left(self, row, step):
        return [row.cast(self.left_dtype)[step * 4 + index].to(INT32) for index in range(4)]

    def multiply_add(self, left, right, accumulator):
        return sum((x * w for x, w in zip(left, right, strict=True)), accumulator)


class WideLeftMicrokernel(DenseMicrokernel):
    """Reads a left operand that has been converted to int32."""

    priority, packed_left_dtype = 100, INT32

    def multiply_add(self, left, right, accumulator):
        return accumulator + left * right.to(INT32)


@pytest.mark.skipif(not get_host_target().int8_operand_dtype, reason="needs int8 dot products")
@pytest.mark.parametrize("microkernel_class", [WidePanelMicrokernel, WideLeftMicrokernel])
def test_one_class_adds_int8_microkernel_with_own_format(microkernel_class, monkeypatch, tmp_path):
    monkeypatch.setenv("PARTITA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(base, "_REGISTRY", list(base._REGISTRY))
    dtypes = get_host_target().int8_operand_dtype, INT8
    register_microkernel(dtypes)(microkernel_class)
    assert isinstance(DenseMicrokernel.get_entry(get_host_target(), *dtypes), microkernel_class)

    graph, rng = GraphBuilder(), np.random.default_rng(0)
    matmul = graph.MatMulInteger(graph.add_input("x", ["m", 3074], UINT8), generate_integers(rng, np.int8, 3074, 65))
    filters = generate_integers(rng, np.int8, 17, 8, 3, 3)
    convolution = graph.ConvInteger(graph.add_input("image", [1, 8, 9, 7], UINT8), filters, pads=[1] * 4)
    image = generate_integers(rng, np.uint8, 1, 8, 9, 7)
    series = ({"x": generate_integers(rng, np.uint8, m, 3074), "image": image} for m in (1, 13))
    assert_matches_numpy(graph.build_model(matmul, convolution), series, threads=[2], tolerance=0)

    graph = GraphBuilder()
    weights = (generate_integers(rng, np.int8, 1, k_size, 4 * 22) for k_size in (8, 22))
    parameters = [np.full(1, 0.003, FLOAT32), np.zeros(1, INT8)] * 2
    operands = graph.add_input("x", [3, "batch", 8]), *weights, *[None] * 5, *parameters
    lstm = graph.DynamicQuantizeLSTM(*operands, hidden_size=22, domain="com.microsoft")
    assert_matches_numpy(graph.build_model(lstm), ({"x": make_normal(3, n, 8)} for n in (1, 5)), threads=[1])
