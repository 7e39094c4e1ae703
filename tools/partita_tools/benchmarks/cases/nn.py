"""Neural network layers: matmul, convolution, pooling, normalization, and their quantized forms."""

import numpy as np

from partita_tools.benchmarks.cases.registry import (
    Case,
    Initializer,
    Size,
    add_case,
    draw_integers,
    draw_normal,
    draw_uniform,
    draw_weights,
    make_constant,
)

_PADS = [1, 1, 1, 1]


def _get_filter_shape(s: Size) -> tuple[int, ...]:
    return s.channels, s.channels, 3, 3


def _draw_affine(size: int) -> tuple[Initializer, Initializer]:
    return draw_weights(size), draw_weights(size, seed=2)


add_case("MatMul", lambda s: Case(draw_normal(*s.matrix), draw_weights(s.columns, s.columns)))
add_case(
    "Gemm",
    lambda s: Case(draw_normal(*s.matrix), draw_weights(s.columns, s.columns), draw_weights(s.columns), transB=1),
)
add_case(
    "Einsum", lambda s: Case(*(draw_normal(4, s.rows, s.channels, seed=n) for n in (0, 1)), equation="hqd,hkd->hqk")
)
add_case("Attention", lambda s: Case(*(draw_normal(1, 4, s.rows, 64, seed=n) for n in range(3)), opset=23))
add_case(
    "RotaryEmbedding",
    lambda s: Case(draw_normal(1, 8, s.rows, 64), draw_uniform(1, s.rows, 32), draw_normal(1, s.rows, 32), opset=23),
)


def _create_rnn_case(s: Size, gates: int) -> Case:
    hidden = 2 * s.channels
    w, r = (draw_weights(gates * hidden, size).array[None] / 2 for size in (s.channels, hidden))
    return Case(draw_normal(s.side, 2, s.channels), Initializer(w), Initializer(r), hidden_size=hidden)


add_case("RNN", lambda s: _create_rnn_case(s, 1))
add_case("GRU", lambda s: _create_rnn_case(s, 3))
add_case("LSTM", lambda s: _create_rnn_case(s, 4))

add_case("LayerNormalization", lambda s: Case(draw_normal(*s.matrix), *_draw_affine(s.columns)))
add_case("RMSNormalization", lambda s: Case(draw_normal(*s.matrix), draw_weights(s.columns), opset=23))
add_case("LpNormalization", lambda s: Case(draw_normal(*s.matrix)))
add_case("InstanceNormalization", lambda s: Case(draw_normal(*s.image), *_draw_affine(s.channels)))
add_case("GroupNormalization", lambda s: Case(draw_normal(*s.image), *_draw_affine(s.channels), num_groups=4))
add_case(
    "BatchNormalization",
    lambda s: Case(draw_normal(*s.image), *_draw_affine(s.channels), *[Initializer(draw_uniform(s.channels))] * 2),
)
add_case("LRN", lambda s: Case(draw_normal(*s.image), size=5))
add_case(
    "GlobalAveragePool GlobalLpPool GlobalMaxPool MeanVarianceNormalization", lambda s: Case(draw_normal(*s.image))
)

add_case("Conv ConvTranspose", lambda s: Case(draw_normal(*s.image), draw_weights(*_get_filter_shape(s)), pads=_PADS))
add_case(
    "DeformConv",
    lambda s: Case(
        draw_normal(*s.image), draw_weights(*_get_filter_shape(s)), draw_normal(1, 18, s.side, s.side), pads=_PADS
    ),
)
add_case(
    "AveragePool LpPool MaxPool", lambda s: Case(draw_normal(*s.image), kernel_shape=[3, 3], strides=[2, 2], pads=_PADS)
)
add_case(
    "MaxUnpool",
    lambda s: Case(
        draw_normal(*s.image), np.arange(np.prod(s.image)).reshape(s.image) * 4, kernel_shape=[2, 2], strides=[2, 2]
    ),
)
add_case(
    "Col2Im",
    lambda s: Case(
        draw_normal(1, s.channels * 9, s.side**2), make_constant([s.side] * 2), make_constant([3, 3]), pads=_PADS
    ),
)
add_case("Resize", lambda s: Case(draw_normal(*s.image), None, make_constant([1, 1, 2, 2], "f4"), mode="linear"))
add_case("Upsample", lambda s: Case(draw_normal(*s.image), make_constant([1, 1, 2, 2], "f4"), opset=9))
add_case("GridSample", lambda s: Case(draw_normal(*s.image), draw_uniform(1, s.side, s.side, 2, low=-1, high=1)))
add_case("AffineGrid", lambda s: Case(draw_normal(s.channels, 2, 3), make_constant([s.channels, *s.image[1:]])))


def _draw_boxes(count: int, side: int) -> np.ndarray:
    """Draw `count` boxes, each as the coordinates of two corners."""
    return np.sort(draw_uniform(count, 2, 2, low=0, high=side - 1), axis=1).reshape(count, 4)


add_case(
    "RoiAlign",
    lambda s: Case(
        *(draw_normal(*s.image), _draw_boxes(s.side, s.side), np.zeros(s.side, np.int64)),
        output_height=7,
        output_width=7,
        sampling_ratio=2,
    ),
)
add_case(
    "MaxRoiPool",
    lambda s: Case(draw_normal(*s.image), np.pad(_draw_boxes(s.side, s.side), [(0, 0), (1, 0)]), pooled_shape=[7, 7]),
)
add_case(
    "NonMaxSuppression",
    lambda s: Case(
        _draw_boxes(s.columns, s.side)[None],
        draw_uniform(1, 4, s.columns),
        make_constant([100]),
        make_constant([0.5], "f4"),
    ),
)

_UNSIGNED = make_constant(0.05, np.float32), make_constant(120, np.uint8)
_SIGNED = make_constant(0.002, np.float32), make_constant(0, np.int8)


def _draw_uint8(*shape: int) -> np.ndarray:
    return draw_integers(256, *shape, dtype=np.uint8)


def _draw_int8_weights(*shape: int) -> Initializer:
    # Use seven bits: with eight, onnxruntime's sums saturate on some processors.
    return Initializer(draw_integers(127, *shape, dtype=np.int8) - 63)


add_case("QuantizeLinear", lambda s: Case(draw_normal(*s.matrix), *_UNSIGNED))
add_case("DequantizeLinear", lambda s: Case(_draw_uint8(*s.matrix), *_UNSIGNED))
add_case("DynamicQuantizeLinear", lambda s: Case(draw_normal(*s.matrix), outputs=3))
add_case(
    "MatMulInteger", lambda s: Case(_draw_uint8(*s.matrix), _draw_int8_weights(s.columns, s.columns), _UNSIGNED[1])
)
add_case(
    "ConvInteger",
    lambda s: Case(_draw_uint8(*s.image), _draw_int8_weights(*_get_filter_shape(s)), _UNSIGNED[1], pads=_PADS),
)
add_case(
    "QLinearMatMul",
    lambda s: Case(_draw_uint8(*s.matrix), *_UNSIGNED, _draw_int8_weights(s.columns, s.columns), *_SIGNED, *_UNSIGNED),
)
add_case(
    "QLinearConv",
    lambda s: Case(
        _draw_uint8(*s.image), *_UNSIGNED, _draw_int8_weights(*_get_filter_shape(s)), *_SIGNED, *_UNSIGNED, pads=_PADS
    ),
)
