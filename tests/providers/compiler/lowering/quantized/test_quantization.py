"""Quantization and integer matmul and convolution, which must equal the NumPy tier bit for bit."""

import numpy as np
import pytest

from tests.support.lowering import assert_lowered, assert_refused, choose_option, generate_integers
from tests.support.nodes import make_floats, make_normal


def generate_parameters(rng, shape, dtype, kind):
    """Return a scale, a zero point and the matching attributes."""
    axis = int(rng.integers(-len(shape), len(shape)))
    block_size, parameter_shape = 0, [] if kind == "tensor" else [shape[axis]]
    if kind == "block":
        block_size, parameter_shape = choose_option(rng, 2, 4, 5), list(shape)
        parameter_shape[axis] = -(-shape[axis] // block_size)
    scale = np.asarray(rng.choice([0.5, 0.013, 0.1], parameter_shape), choose_option(rng, np.float32, np.float16))
    zero_point = generate_integers(rng, dtype, *parameter_shape) if rng.random() < 0.8 else None
    options = {"constants": choose_option(rng, (), (1, 2)), "symbolic": choose_option(rng, True, False)}
    return scale, zero_point, {"axis": axis, "block_size": block_size, "tolerance": 0, **options}


@pytest.mark.parametrize("kind", ["tensor", "axis", "block"])
@pytest.mark.parametrize("seed", range(4))
def test_quantize_and_dequantize(kind, seed):
    rng, shape = np.random.default_rng([seed, len(kind)]), (3, 7, 37)
    dtype = (np.uint8, np.int8, np.uint16, np.int16)[seed]
    scale, zero_point, node = generate_parameters(rng, shape, dtype, kind)
    x = make_normal(*shape) * 10
    x[0, 0, :8] = np.nan, np.inf, -np.inf, 0.25, 0.75, -0.25, 6e4, -6e4
    assert_lowered("QuantizeLinear", x.astype(scale.dtype), scale, zero_point, **node)
    assert_lowered("DequantizeLinear", generate_integers(rng, dtype, *shape), scale, zero_point, **node)


def test_scale_of_wrong_length_raises():
    assert_refused("QuantizeLinear", make_normal(2, 3), make_floats(1, 2), message="scale has shape")


def test_dynamic_quantize():
    x = make_normal(5, 67)
    others = np.abs(x), -np.abs(x), x * 0, np.where(x > 1, np.nan, x), make_normal(2, 300) * 1e-3
    extra_feeds = [{"x0": other} for other in others]
    assert_lowered("DynamicQuantizeLinear", x, outputs=3, symbolic=True, extra_feeds=extra_feeds, tolerance=0)


@pytest.mark.parametrize("seed", range(12))
def test_matmul_integer(seed):
    rng = np.random.default_rng(seed)
    reduction_size = choose_option(rng, 1, 40, 259, 700)
    a_shape = choose_option(rng, (reduction_size,), (9, reduction_size), (2, 9, reduction_size))
    b_shape = choose_option(rng, (reduction_size,), (reduction_size, 21), (reduction_size, 21), (2, reduction_size, 21))
    a, b = (generate_integers(rng, choose_option(rng, np.uint8, np.int8), *s) for s in (a_shape, b_shape))
    a_zero = generate_integers(rng, a.dtype, *choose_option(rng, (), a_shape[-2:-1]))
    b_zero = generate_integers(rng, b.dtype, *choose_option(rng, (), b_shape[1:][-1:]))
    zeros = choose_option(rng, (), (a_zero,), (None, b_zero), (a_zero, b_zero))
    constants = ((), (1, 3), (1,))[seed % 3]
    assert_lowered("MatMulInteger", a, b, *zeros, constants=constants, symbolic=seed % 2)


@pytest.mark.parametrize("constants", [(), (1,)])
def test_sums_beyond_float32_precision_are_exact(constants):
    a, b = np.full((3, 1035), 255, np.uint8), np.full((1035, 17), 255, np.uint8)
    assert_lowered("MatMulInteger", a, b, constants=constants)
    x, w = np.full((1, 59, 4, 4), 255, np.uint8), np.full((2, 59, 3, 3), 255, np.uint8)
    assert_lowered("ConvInteger", x, w, constants=constants)


@pytest.mark.parametrize("seed", range(9))
def test_conv_integer(seed):
    rng = np.random.default_rng(seed)
    group, group_channels, filters = ((1, 70, 5), (2, 61, 6), (4, 1, 4), (1, 3, 18))[seed % 4]
    x = generate_integers(rng, np.uint8, 2, group * group_channels, 6, 7)
    w = generate_integers(
        rng, choose_option(rng, np.uint8, np.int8), filters, group_channels, 3, choose_option(rng, 1, 3)
    )
    assert_lowered(
        "ConvInteger",
        *(x, w, generate_integers(rng, x.dtype), generate_integers(rng, w.dtype, *choose_option(rng, (), (filters,)))),
        constants=((), (1, 3), (1, 2, 3))[seed % 3],
        symbolic=seed % 3 == 1,
        group=group,
        pads=rng.integers(0, 3, 4).tolist(),
        strides=rng.integers(1, 3, 2).tolist(),
        dilations=rng.integers(1, 3, 2).tolist(),
    )
