"""Cast between numbers, strings and the narrow types."""

import ml_dtypes
import numpy as np
import pytest

from partita.ir import dtypes
from tests.support.nodes import (
    assert_matches_onnxruntime,
    assert_outputs_match,
    make_floats,
    make_ints,
    run_numpy,
)

NATIVE_DTYPES = [dtypes.BOOL, dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64, *dtypes.INTEGERS]


def run_cast(x, dtype, **attributes):
    return run_numpy("Cast", x, to=dtypes.to_onnx(np.dtype(dtype)), opset=25, **attributes)[0]


@pytest.mark.parametrize("source", NATIVE_DTYPES, ids=str)
def test_native_dtypes_match_onnxruntime(source):
    for target in [*NATIVE_DTYPES, dtypes.STRING]:
        x = make_floats(0, 0.75, 1, 100.5).astype(source)
        assert_matches_onnxruntime("Cast", x, to=dtypes.to_onnx(target), opset=9)


@pytest.mark.parametrize("x", [make_floats(np.nan, np.inf, -np.inf, 1e-9, 0.1), np.float32(2), make_floats()])
def test_floats_to_strings(x):
    assert_matches_onnxruntime("Cast", x, to=dtypes.to_onnx(dtypes.STRING))


def test_strings_to_numbers():
    strings = np.array(["+INF", "-inf", "nAn", "1E2"], object)
    assert_outputs_match([run_cast(strings, np.float32)], [make_floats(np.inf, -np.inf, np.nan, 100)])
    strings = np.array([str(2**63 - 1), "-5", "100.5"], object)
    assert_outputs_match([run_cast(strings, np.int64)], [make_ints(2**63 - 1, -5, 100)])


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, object])
def test_round_trip_at_rank_zero(dtype):
    assert_outputs_match([run_cast(run_cast(np.float64(-3), dtype), np.int64)], [np.array(-3)])


def test_cast_to_int4_truncates_high_bits():
    assert run_cast(make_ints(7, 8, -9, 2**40 + 1), ml_dtypes.int4).tolist() == [7, -8, 7, 1]


def test_float8_honors_saturate():
    x, dtype = make_floats(1e6, -np.inf), ml_dtypes.float8_e4m3fn
    assert run_cast(x, dtype).tolist() == [448, -448]
    assert np.isnan(run_cast(x, dtype, saturate=0)).all()


def test_float64_is_rounded_once():
    tie = 1 + 2**-8  # Halfway between two bfloat16 numbers.
    actual = run_cast(np.array([tie - 2**-40, tie, tie + 2**-40]), ml_dtypes.bfloat16)
    assert actual.tolist() == [1, 1, 1 + 2**-7]


@pytest.mark.parametrize(("round_mode", "expected"), [("up", [2, 4, 4]), ("down", [2, 2, 2]), ("nearest", [2, 2, 4])])
def test_float8_e8m0_honors_round_mode(round_mode, expected):
    assert run_cast(make_floats(2, 2.5, 3), ml_dtypes.float8_e8m0fnu, round_mode=round_mode).tolist() == expected
