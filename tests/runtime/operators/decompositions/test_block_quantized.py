import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import partita
from partita.operators.inference.outputs import FOLDING_LIMIT
from tests.support.decompositions import build_contrib_model, check_node, make_quantized, run_node
from tests.support.nodes import (
    NUMPY_TIER,
    assert_outputs_match,
    create_onnxruntime_session,
    make_normal,
)

WEIGHTS = range(1, 6)


def make_n_bits_case(bits=4, k=80, columns=7, block_size=32, zero=None, dtype=np.float32):
    blocks = -(-k // block_size)
    zero_points = {
        None: None,
        "packed": make_quantized(columns, -(-blocks * bits // 8)),
        "float": make_normal(columns, blocks) + 2 ** (bits - 1),
    }[zero]
    scales = (make_normal(columns, blocks) / 2**bits).astype(dtype)
    packed = make_quantized(columns, blocks, block_size * bits // 8)
    node = {"K": k, "N": columns, "bits": bits, "block_size": block_size}
    return [make_normal(2, 3, k, dtype=dtype), packed, scales, zero_points], node


# onnxruntime has no kernel for 8 bits with float zero points.
@pytest.mark.parametrize(
    ("bits", "zero"), [*itertools.product([2, 4, 8], [None, "packed"]), (2, "float"), (4, "float")]
)
def test_matmul_n_bits(bits, zero):
    inputs, node = make_n_bits_case(bits, zero=zero)
    check_node("MatMulNBits", *inputs, None, make_normal(7), weights=WEIGHTS, **node)


@pytest.mark.parametrize("weights", [WEIGHTS, ()])
@pytest.mark.parametrize("zero", [None, "float"])
def test_g_idx_maps_columns_to_blocks(zero, weights):
    inputs, node = make_n_bits_case(k=96, zero=zero)
    order = np.random.default_rng(0).permutation(96).astype(np.int32) // 32
    check_node("MatMulNBits", *inputs, order, weights=weights, **node)


def test_g_idx_with_packed_zero_points():
    """onnxruntime drops packed zero points if g_idx is set, so it runs the unpermuted columns."""
    (a, *weight), node = make_n_bits_case(k=96, zero="packed")
    model, feeds = build_contrib_model("MatMulNBits", a, *weight, **node)
    packed, *parameters = weight
    order = np.arange(96, dtype=np.int32).reshape(3, 32)[::-1].ravel()
    actual = run_node("MatMulNBits", a[..., order], packed[:, ::-1], *parameters, order // 32, **node)
    assert_outputs_match(actual, create_onnxruntime_session(model).run(None, feeds))


def test_float16_with_runtime_weights():
    inputs, node = make_n_bits_case(zero="packed", dtype=np.float16)
    check_node("MatMulNBits", *inputs, unranked=True, tolerance=1e-2, **node)


def measure_max_allocation(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_large_matrix_is_dequantized_at_load():
    inputs, node = make_n_bits_case(k=1024, columns=2 * FOLDING_LIMIT // 1024, zero="packed")
    model, feeds = build_contrib_model("MatMulNBits", *inputs, weights=WEIGHTS, **node)
    session = partita.InferenceSession(model, providers=NUMPY_TIER)
    assert measure_max_allocation(lambda: session.run(None, feeds)) < FOLDING_LIMIT


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(("k", "weights"), [(32, WEIGHTS), (21, ())])
def test_matmul_bnb4(quant_type, k, weights):
    inputs = (
        make_normal(3, k),
        make_quantized((7 * k + 1) // 2),
        abs(make_normal(-(-7 * k // 16))),
    )
    node = {"K": k, "N": 7, "block_size": 16, "quant_type": quant_type, "weights": weights}
    check_node("MatMulBnb4", *inputs, **node)


def test_matmul_bnb4_untransposed():
    """onnxruntime's CPU kernel is incorrect for transB=0, so transB=1 is the reference."""
    weight, node = (
        (make_quantized(112), make_normal(14)),
        {"K": 32, "N": 7, "block_size": 16, "quant_type": 1},
    )
    [matrix] = run_node("MatMulBnb4", np.eye(32, dtype=np.float32), *weight, **node)
    a = make_normal(3, 7)
    assert_outputs_match(run_node("MatMulBnb4", a, *weight, transB=0, **node), [a @ matrix.T])


INDICES = np.array([[3, -1, 0], [17, 40, -41]])  # The last two are out of range.


@pytest.mark.parametrize("has_zero", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_from_packed_bytes(bits, has_zero):
    zero = make_quantized(20, -(-3 * bits // 8)) if has_zero else None
    inputs = make_quantized(20, 48 * bits // 8), INDICES, make_normal(20, 3), zero
    check_node("GatherBlockQuantized", *inputs, bits=bits, block_size=16, weights=[0, 2, 3])


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 2), (1, 0), (-1, 2)])
def test_gather_from_int4(dtype, gather_axis, quantize_axis):
    shape = [20, 18, 36]
    data = make_quantized(*shape).astype(dtype)
    shape[quantize_axis] = -(-shape[quantize_axis] // 16)
    inputs = (
        data,
        INDICES.astype(np.int32),
        make_normal(*shape),
        make_quantized(*shape).astype(dtype),
    )
    node = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    check_node("GatherBlockQuantized", *inputs, weights=[0, 2, 3], **node)


def test_embedding_table_stays_packed():
    table = make_quantized(8192, 128)
    model, feeds = build_contrib_model("GatherBlockQuantized", table, INDICES, make_normal(8192, 2), weights=[0, 2])

    def load_and_run():
        partita.InferenceSession(model, providers=NUMPY_TIER).run(None, feeds)

    load_and_run()  # Exclude the allocations of imports.
    assert measure_max_allocation(load_and_run) < 4 * table.nbytes  # Dequantised, it would be eight times.


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bits": 3}, "bits must be 2, 4 or 8"),
        ({"block_size": 24}, "power of two"),
        ({"N": 8}, "B must have 8 x 48 elements"),
        ({"weight_prepacked": 1}, "weight_prepacked is not supported"),
    ],
)
def test_invalid_or_unsupported(change, cause):
    inputs, node = make_n_bits_case()
    with pytest.raises(partita.PartitaError, match=cause):
        run_node("MatMulNBits", *inputs, weights=WEIGHTS, **node | change)
