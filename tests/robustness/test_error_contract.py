"""Float32 MatMul and Conv meet the error contract of docs/limits.md, on every CPU algorithm."""

import numpy as np
import pytest

import partita
from partita.ir.dtypes import FLOATS_16BIT
from partita_cpu.kernels.convolution import winograd_inputs
from tests.support.cpu.compiled import create_compiled_session, verify_and_list_kernels
from tests.support.cpu.error_contract import ErrorContractCase, draw_case, force_paired_gemm, force_winograd
from tests.support.graphs import GraphBuilder
from tests.support.nodes import NUMPY_TIER, make_normal


def force_fast_algorithm(op_type, seed=0):
    return force_winograd(seed) if op_type == "Conv" else force_paired_gemm()


def compute_compiled_error_ratio(case):
    return case.compute_error_ratio(create_compiled_session(case.build_model(), threads=2))


SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(12, 120))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op_type", ["MatMul", "Conv"])
def test_random_graph_with_forced_fast_algorithm(op_type, seed):
    with force_fast_algorithm(op_type, seed):
        assert compute_compiled_error_ratio(draw_case(op_type, seed)) <= 1


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("op_type", ["MatMul", "Conv"])
def test_random_graph_with_default_settings(op_type, seed):
    case = draw_case(op_type, seed)
    assert compute_compiled_error_ratio(case) <= 1
    numpy_session = partita.InferenceSession(case.build_model(), providers=NUMPY_TIER)
    assert case.compute_error_ratio(numpy_session) <= 1


def test_error_ratio_detects_missing_check(monkeypatch, tmp_path):
    monkeypatch.setenv("PARTITA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(winograd_inputs, "emit_patch_check", lambda *arguments: arguments[-1][0] > -1)
    # No other test has 17 channels, so none shares the unchecked kernel.
    x = make_normal(1, 17, 12, 12)
    x[..., :6, :6] = 1e6
    with force_winograd(plan_index=-1):
        assert compute_compiled_error_ratio(ErrorContractCase("Conv", make_normal(16, 17, 3, 3), {}, [x])) > 1


@pytest.mark.parametrize("op_type", ["MatMul", "Conv"])
def test_fast_algorithm_accepts_ordinary_inputs(op_type):
    weight, x = make_normal(384, 128), make_normal(64, 384, seed=1)
    if op_type == "Conv":
        weight, x = make_normal(32, 64, 3, 3), make_normal(1, 64, 16, 16, seed=1)
    direct_weight = weight.copy()
    np.moveaxis(direct_weight, 1 if op_type == "MatMul" else 0, 0)[0] = 1  # One integer column.
    with force_fast_algorithm(op_type):
        models = (ErrorContractCase(op_type, w, {}, [x]).build_model() for w in (weight, direct_weight))
        fast, direct = (create_compiled_session(m).run(None, {"x": x})[0][:, 1:] for m in models)
    assert (fast != direct).mean() > 0.5


@pytest.mark.parametrize("fill_value", [-9999, 1e20])
def test_conv_ignores_no_data_value_outside_window(fill_value):
    x = abs(make_normal(1, 64, 40, 40))
    x[..., 9:22, 11:29] = fill_value
    case = ErrorContractCase("Conv", make_normal(64, 64, 3, 3) / 24, {"pads": [1] * 4}, [x])
    assert compute_compiled_error_ratio(case) <= 1


def test_causal_conv_ignores_later_frames():
    x = make_normal(1, 128, 1000)
    x[..., 501:] = -1e4
    case = ErrorContractCase("Conv", make_normal(128, 128, 3) / 20, {"pads": [2, 0]}, [x])
    assert compute_compiled_error_ratio(case) <= 1


@pytest.mark.parametrize("dtype", FLOATS_16BIT)
def test_conv_with_16_bit_weight_uses_winograd(dtype):
    g = GraphBuilder()
    x = g.Relu(g.add_input("x", [1, 64, 16, 16], dtype))
    y = g.Conv(x, make_normal(32, 64, 3, 3).astype(dtype), pads=[1] * 4)
    feeds = {"x": make_normal(1, 64, 16, 16, seed=1).astype(dtype)}
    with force_winograd():
        assert "Winograd" in verify_and_list_kernels(g.build_model(g.Cast(y, to=1)), [feeds])


def test_binary_conv_is_exact():
    x, weight = np.sign(make_normal(1, 64, 40, 40)), np.sign(make_normal(64, 64, 3, 3))
    assert compute_compiled_error_ratio(ErrorContractCase("Conv", weight, {"pads": [1] * 4}, [x])) == 0


def test_stochastic_matrix():
    states = np.arange(256)

    def build_gaussian_rows(centers, width):
        rows = np.exp(-((states - centers[:, None]) ** 2) / (2 * width**2))
        return (rows / rows.sum(1, keepdims=True)).astype(np.float32)

    transitions = 0.999 * build_gaussian_rows(states, 8) + 0.001 / len(states)
    x = build_gaussian_rows(np.random.default_rng(0).uniform(0, len(states), 400), 10)
    with force_paired_gemm():
        assert compute_compiled_error_ratio(ErrorContractCase("MatMul", transitions, {}, [x])) <= 1


@pytest.mark.parametrize("channel_count", [16, 128, 512])
@pytest.mark.parametrize("alignment", ["smallest weights", "proportional"])
def test_conv_inputs_aligned_with_filter_near_threshold(channel_count, alignment):
    """The worst cases of the lower bound and of the rounding error, over a sweep of contrasts."""
    weight = np.repeat(make_normal(16, channel_count, 1), 3, axis=2) + make_normal(16, channel_count, 3) / 50
    if alignment == "proportional":
        pattern = weight[0, :, 1]
    else:
        pattern = abs(weight[0, :, 1]) < np.quantile(abs(weight[0, :, 1]), 0.4)
    length = 3000
    gains = np.where(np.arange(length) % 7 < 4, 1, np.geomspace(1, 1000, length))
    x = pattern[:, None] * gains * (1 + make_normal(1, channel_count, length) / 20)
    for plan_index in range(4):
        with force_winograd(plan_index):
            case = ErrorContractCase("Conv", weight, {}, [x.astype(np.float32)])
            assert compute_compiled_error_ratio(case) <= 1
