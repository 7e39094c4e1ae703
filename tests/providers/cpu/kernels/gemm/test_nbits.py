"""MatMulNBits, whose weights stay quantized in the compiled tier."""

import itertools
import tracemalloc

import numpy as np
import pytest

import partita
from tests.support.cpu.compiled import assert_all_compiled, create_compiled_session, verify_and_list_kernels
from tests.support.decompositions import make_quantized
from tests.support.graphs import GraphBuilder
from tests.support.nodes import assert_outputs_match, create_onnxruntime_session, make_normal


def add_matmul_nbits(g, x, k_size, columns, bits=4, size=32, zeros=False, level=0, scales=None, bias=None):
    blocks = k_size // size
    if scales is None:
        scales = make_normal(columns, blocks) / 2**bits / np.float32(k_size**0.5)
    zero_points = make_quantized(columns, -(-blocks * bits // 8)) if zeros else None
    operands = make_quantized(columns, blocks, size * bits // 8), scales, zero_points, None, bias
    sizes = {"K": k_size, "N": columns, "bits": bits, "block_size": size}
    return g.MatMulNBits(x, *operands, domain="com.microsoft", accuracy_level=level, **sizes)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(
    ("bits", "size", "zeros", "k_size", "columns"),
    [(4, 32, False, 96, 130), (4, 16, True, 80, 1), (8, 128, True, 128, 47), (2, 64, False, 192, 17)],
)
def test_row_counts_around_tile_boundaries(bits, size, zeros, k_size, columns, level, lanes):
    g = GraphBuilder()
    x = g.add_input("x", ["n", "m", k_size])
    y = add_matmul_nbits(g, x, k_size, columns, bits, size, zeros, level, bias=make_normal(columns))
    series = ({"x": make_normal(n, m, k_size)} for n, m in itertools.product((1, 2), (0, 1, 3, 5, 150)))
    assert "NBitsGemm" in verify_and_list_kernels(g.build_model(g.Relu(y)), series, lanes, 1e-5)


@pytest.mark.parametrize(("bits", "zeros"), [(4, False), (4, True), (8, False), (8, True)])
def test_int8_sums_are_exact(bits, zeros, lanes):
    """With scales of 1 for both operands, every operation of either tier is exact."""
    g = GraphBuilder()
    scales = np.ones((40, 4), np.float32)
    model = g.build_model(add_matmul_nbits(g, g.add_input("x", ["m", 256]), 256, 40, bits, 64, zeros, 4, scales))
    x = make_quantized(9, 256, dtype=np.int8).clip(-127).astype(np.float32)
    x[:, ::64], x[0], x[1] = 127, 127, -127
    assert "NBitsGemm" in verify_and_list_kernels(model, [{"x": x}], lanes, tolerance=0)


@pytest.mark.parametrize("level", [0, 4])
def test_matches_onnxruntime(level):
    g = GraphBuilder()
    model = g.build_model(add_matmul_nbits(g, g.add_input("x", ["m", 256]), 256, 64, level=level))
    feeds = {"x": make_normal(7, 256)}
    expected = create_onnxruntime_session(model.SerializeToString()).run(None, feeds)
    assert_outputs_match(create_compiled_session(model).run(None, feeds), expected, 1e-5)


@pytest.mark.parametrize("level", [0, 4])
def test_special_values_and_strided_rows(level):
    g = GraphBuilder()
    model = g.build_model(add_matmul_nbits(g, g.Transpose(g.add_input("x", [64, "m"])), 64, 20, level=level))
    x = make_normal(64, 6)
    x[3, 0], x[40, 1], x[:, 2], x[9, 3], x[:, 4] = np.nan, np.inf, 0, 3e38, 1e-44
    assert "NBitsGemm" in verify_and_list_kernels(model, [{"x": x}])


def test_float16_vector_input():
    g = GraphBuilder()
    scales, x = make_normal(24, 2, dtype=np.float16) / 64, g.add_input("x", [64], np.float16)
    model = g.build_model(add_matmul_nbits(g, x, 64, 24, scales=scales, bias=make_normal(24, dtype=np.float16)))
    series = [{"x": make_normal(64, dtype=np.float16)}]
    assert "NBitsGemm" in verify_and_list_kernels(model, series, tolerance=4e-3)


def test_weight_is_not_dequantized_in_memory():
    g = GraphBuilder()
    model = g.build_model(add_matmul_nbits(g, g.add_input("x", ["m", 2048]), 2048, 2048)).SerializeToString()
    create_compiled_session(model).run(None, {"x": make_normal(1, 2048)})  # Exclude compilation's memory.
    tracemalloc.start()
    create_compiled_session(model).run(None, {"x": make_normal(1, 2048)})
    max_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max_bytes < 2048 * 2048 * 4


def test_errors_name_node_and_session_stays_compiled():
    g = GraphBuilder()
    y = add_matmul_nbits(g, g.add_input("x", ["m", "k"]), 32, 8)
    session = create_compiled_session(g.build_model(g.Gather(y, g.add_input("i", [1], np.int64))))
    with pytest.raises(partita.PartitaError, match="Gather"):
        session.run(None, {"x": make_normal(2, 32), "i": np.array([2])})
    with pytest.raises(partita.PartitaError, match="MatMulNBits"):
        session.run(None, {"x": make_normal(2, 31), "i": np.array([1])})
    session.run(None, {"x": make_normal(2, 32), "i": np.array([1])})
    assert_all_compiled(session)


def test_preferred_provider_gets_decomposition():
    g = GraphBuilder()
    model = g.build_model(add_matmul_nbits(g, g.add_input("x", [512, 512]), 512, 512))
    [record] = partita.plan_placement(model, ["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert record.provider == "CUDAExecutionProvider"
