"""Tiny versions of real architectures, with random weights and the node patterns of PyTorch's exporters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from tests.support.graphs import GraphBuilder
from tests.support.nodes import Feeds, make_normal

_VOCABULARY_SIZE = 97
_MAX_POSITIONS = 512
_LOWEST_FLOAT32 = float(np.finfo(np.float32).min)


class TinyModel(NamedTuple):
    model: onnx.ModelProto
    make_feeds: Callable[..., Feeds]  # Takes sizes and `seed` by keyword; all have defaults.


def _add_linear(g: GraphBuilder, x: str, inputs: int, outputs: int, bias: bool = True) -> str:
    result = g.MatMul(x, g.add_weight(inputs, outputs, scale=inputs**-0.5))
    return g.Add(g.add_weight(outputs, scale=0.1), result) if bias else result


def _add_norm_scale(g: GraphBuilder, width: int) -> str:
    return g.add_weight(width, scale=0.1, mean=1)


def _add_gelu(g: GraphBuilder, x: str) -> str:
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)), 0.5)


def _add_feed_forward(g: GraphBuilder, x: str, width: int) -> str:
    return _add_linear(g, _add_gelu(g, _add_linear(g, x, width, 4 * width)), 4 * width, width)


def _add_unsqueeze(g: GraphBuilder, x: str, *axes: int) -> str:
    return g.Unsqueeze(x, axes=axes) if g.opset < 13 else g.Unsqueeze(x, axes)


def _add_axis_size(g: GraphBuilder, x: str, axis: int) -> str:
    return _add_unsqueeze(g, g.Gather(g.Shape(x), axis, axis=0), 0)


def _add_view(g: GraphBuilder, x: str, *trailing: int) -> str:
    """Add the nodes of `x.view(x.size(0), x.size(1), *trailing)`."""
    sizes = g.Concat(_add_axis_size(g, x, 0), _add_axis_size(g, x, 1), *([n] for n in trailing), axis=0)
    return g.Reshape(x, sizes)


def _split_heads(g: GraphBuilder, x: str, heads: int, size: int, perm=(0, 2, 1, 3)) -> str:
    return g.Transpose(_add_view(g, x, heads, size), perm=perm)


def _join_heads(g: GraphBuilder, x: str, width: int) -> str:
    return _add_view(g, g.Transpose(x, perm=[0, 2, 1, 3]), width)


def _make_tokens(batch: int, length: int, total_length: int, seed: int) -> Feeds:
    """Create token IDs, and a mask of `total_length` columns in which every row but the first is padded."""
    rng = np.random.default_rng([seed, batch, length])
    valid_lengths = rng.integers(total_length // 2, total_length + 1, (batch, 1))
    valid_lengths[:1] = total_length
    return {
        "input_ids": rng.integers(0, _VOCABULARY_SIZE, (batch, length)),
        "attention_mask": (np.arange(total_length) < valid_lengths).astype(np.int64),
    }


def _add_conv(g: GraphBuilder, x: str, inputs: int, outputs: int, kernel_shape: tuple, stride: int = 1) -> str:
    filters = g.add_weight(outputs, inputs, *kernel_shape, scale=(inputs * math.prod(kernel_shape)) ** -0.5)
    geometry = {"strides": [stride] * len(kernel_shape), "pads": [n // 2 for n in kernel_shape] * 2}
    return g.Conv(x, filters, g.add_weight(outputs, scale=0.1), kernel_shape=kernel_shape, **geometry)


def build_bert(width: int = 48, layer_count: int = 2, heads: int = 4, seed: int = 0) -> TinyModel:
    """Build an encoder at opset 11, with the symbolic sizes `batch` and `length`."""
    g, size = GraphBuilder(11, seed), width // heads
    names = "input_ids", "attention_mask", "token_type_ids"
    ids, mask, types = (g.add_input(name, ["batch", "length"], np.int64) for name in names)

    def add_normalization(x: str) -> str:
        centered = g.Sub(x, g.ReduceMean(x, axes=[-1]))
        deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centered, 2.0), axes=[-1]), 1e-12))
        return g.Add(
            g.Mul(g.Div(centered, deviation), _add_norm_scale(g, width)),
            g.add_weight(width, scale=0.1),
        )

    mask = g.Cast(_add_unsqueeze(g, _add_unsqueeze(g, mask, 1), 2), to=TensorProto.FLOAT)
    mask = g.Mul(g.Sub(1.0, mask), _LOWEST_FLOAT32)
    positions = g.Slice(np.arange(_MAX_POSITIONS)[None], [0], _add_axis_size(g, ids, 1), [1], [1])
    x = g.Add(
        g.Gather(g.add_weight(_VOCABULARY_SIZE, width), ids),
        g.Gather(g.add_weight(2, width), types),
    )
    x = add_normalization(g.Add(x, g.Gather(g.add_weight(_MAX_POSITIONS, width), positions)))
    for _ in range(layer_count):
        query = _split_heads(g, _add_linear(g, x, width, width), heads, size)
        key = _split_heads(g, _add_linear(g, x, width, width), heads, size, (0, 2, 3, 1))
        value = _split_heads(g, _add_linear(g, x, width, width), heads, size)
        scores = g.Add(g.Div(g.MatMul(query, key), math.sqrt(size)), mask)
        context = _join_heads(g, g.MatMul(g.Softmax(scores, axis=3), value), width)
        x = add_normalization(g.Add(_add_linear(g, context, width, width), x))
        x = add_normalization(g.Add(_add_feed_forward(g, x, width), x))

    def make_feeds(batch: int = 2, length: int = 19, seed: int = 0) -> Feeds:
        tokens = _make_tokens(batch, length, length, seed)
        return tokens | {"token_type_ids": tokens["input_ids"] % 2}

    return TinyModel(g.build_model(last_hidden_state=x), make_feeds)


def build_resnet(width: int = 8, layer_count: int = 2, classes: int = 10, seed: int = 0) -> TinyModel:
    """Build `layer_count` stages of two bottleneck blocks, with the symbolic sizes `batch`, `height` and `width`."""
    g = GraphBuilder(17, seed)
    x = g.add_input("pixel_values", ["batch", 3, "height", "width"])
    x = g.Relu(_add_conv(g, x, 3, width, (7, 7), 2))
    x, channels = g.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]), width
    for stage in range(layer_count):
        bottleneck_width = width << stage
        for block in range(2):
            stride = 2 if stage and not block else 1
            y = g.Relu(_add_conv(g, x, channels, bottleneck_width, (1, 1)))
            y = g.Relu(_add_conv(g, y, bottleneck_width, bottleneck_width, (3, 3), stride))
            y = _add_conv(g, y, bottleneck_width, 4 * bottleneck_width, (1, 1))
            shortcut = x if block else _add_conv(g, x, channels, 4 * bottleneck_width, (1, 1), stride)
            x, channels = g.Relu(g.Add(y, shortcut)), 4 * bottleneck_width
    pooled = g.Flatten(g.GlobalAveragePool(x), axis=1)
    classifier = g.add_weight(classes, channels, scale=channels**-0.5)
    logits = g.Gemm(pooled, classifier, g.add_weight(classes), transB=1)

    def make_feeds(batch: int = 2, height: int = 32, width: int = 37, seed: int = 0) -> Feeds:
        return {"pixel_values": make_normal(batch, 3, height, width, seed=seed)}

    return TinyModel(g.build_model(logits=logits), make_feeds)


def build_whisper_encoder(
    width: int = 48, layer_count: int = 2, heads: int = 3, mels: int = 20, seed: int = 0
) -> TinyModel:
    """Build a pre-norm audio encoder at opset 17, with the symbolic sizes `batch` and `frames`."""
    g, size = GraphBuilder(17, seed), width // heads

    def add_normalization(x: str) -> str:
        return g.LayerNormalization(x, _add_norm_scale(g, width), g.add_weight(width, scale=0.1), axis=-1)

    x = g.add_input("input_features", ["batch", mels, "frames"])
    x = _add_gelu(g, _add_conv(g, x, mels, width, (3,)))
    x = g.Transpose(_add_gelu(g, _add_conv(g, x, width, width, (3,), 2)), perm=[0, 2, 1])
    x = g.Add(x, g.Slice(g.add_weight(_MAX_POSITIONS, width), [0], _add_axis_size(g, x, 1), [0]))
    for _ in range(layer_count):
        y = add_normalization(x)
        query = _split_heads(g, g.Mul(_add_linear(g, y, width, width), size**-0.5), heads, size)
        key = _split_heads(g, _add_linear(g, y, width, width, False), heads, size, (0, 2, 3, 1))
        value = _split_heads(g, _add_linear(g, y, width, width), heads, size)
        weights = g.Softmax(g.MatMul(g.Mul(query, 1.0), g.Mul(key, 1.0)), axis=-1)
        x = g.Add(x, _add_linear(g, _join_heads(g, g.MatMul(weights, value), width), width, width))
        x = g.Add(x, _add_feed_forward(g, add_normalization(x), width))

    def make_feeds(batch: int = 2, frames: int = 50, seed: int = 0) -> Feeds:
        return {"input_features": make_normal(batch, mels, frames, seed=seed)}

    return TinyModel(g.build_model(last_hidden_state=add_normalization(x)), make_feeds)


def build_llama_step(
    width: int = 64, layer_count: int = 2, heads: int = 4, key_heads: int = 2, seed: int = 0
) -> TinyModel:
    """Build a decoder at opset 18, with the symbolic sizes `batch`, `length` and `past`, which may be 0.

    Its inputs include `past_key_N` and `past_value_N`. Its outputs are `logits`, then the extended caches.
    """
    g, size, hidden = GraphBuilder(18, seed), width // heads, width * 8 // 3
    ids = g.add_input("input_ids", ["batch", "length"], np.int64)
    padding = g.add_input("attention_mask", ["batch", "total"], np.int64)
    caches = [f"{kind}_{layer}" for layer in range(layer_count) for kind in ("key", "value")]
    for name in caches:
        g.add_input(f"past_{name}", ["batch", key_heads, "past", size])

    def add_normalization(x: str) -> str:
        scale = g.Reciprocal(g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), [-1]), 1e-5)))
        return g.Mul(_add_norm_scale(g, width), g.Mul(x, scale))

    batch, past = g.Shape(ids, start=0, end=1), g.Squeeze(g.Shape("past_key_0", start=2, end=3))
    total_length = g.Add(past, g.Squeeze(g.Shape(ids, start=1, end=2)))
    positions = g.Range(past, total_length, 1)
    causal = g.LessOrEqual(g.Range(0, total_length, 1), _add_unsqueeze(g, positions, 1))
    allowed = g.And(causal, _add_unsqueeze(g, g.Cast(padding, to=TensorProto.BOOL), 1, 2))
    mask = g.Where(allowed, 0.0, -math.inf)
    frequencies = (1e4 ** -np.linspace(0, 1, size // 2, endpoint=False)).astype(np.float32)
    angles = g.Mul(_add_unsqueeze(g, g.Cast(positions, to=TensorProto.FLOAT), 1), frequencies)
    angles = g.Concat(angles, angles, axis=-1)
    cos, sin = g.Cos(angles), g.Sin(angles)

    def add_rotary_embedding(x: str) -> str:
        low, high = g.Slice(x, [0], [size // 2], [3]), g.Slice(x, [size // 2], [2**63 - 1], [3])
        return g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(high), low, axis=-1), sin))

    def repeat_key_heads(x: str) -> str:
        length = g.Shape(x, start=2, end=3)
        shape = g.Concat(batch, [key_heads, heads // key_heads], length, [size], axis=0)
        repeated = g.Expand(_add_unsqueeze(g, x, 2), shape)
        return g.Reshape(repeated, g.Concat(batch, [heads], length, [size], axis=0))

    def add_projection(x: str, count: int) -> str:
        return _split_heads(g, _add_linear(g, x, width, count * size, False), count, size)

    table = g.add_weight(_VOCABULARY_SIZE, width)
    x, present = g.Gather(table, ids), {}
    for layer in range(layer_count):
        y = add_normalization(x)
        query = add_rotary_embedding(add_projection(y, heads))
        key = g.Concat(f"past_key_{layer}", add_rotary_embedding(add_projection(y, key_heads)), axis=-2)
        value = g.Concat(f"past_value_{layer}", add_projection(y, key_heads), axis=-2)
        present |= {f"present_key_{layer}": key, f"present_value_{layer}": value}
        key = g.Transpose(repeat_key_heads(key), perm=[0, 1, 3, 2])
        scores = g.MatMul(g.Mul(query, size**-0.25), g.Mul(key, size**-0.25))
        weights = g.Softmax(g.Add(scores, mask), axis=-1)
        context = g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), repeat_key_heads(value))
        x = g.Add(x, _add_linear(g, _join_heads(g, context, width), width, width, False))
        y = add_normalization(x)
        gate = _add_linear(g, y, width, hidden, False)
        gated = g.Mul(g.Mul(gate, g.Sigmoid(gate)), _add_linear(g, y, width, hidden, False))
        x = g.Add(x, _add_linear(g, gated, hidden, width, False))
    logits = g.MatMul(add_normalization(x), g.Transpose(table, perm=[1, 0]))

    def make_feeds(batch: int = 2, length: int = 5, past: int = 7, seed: int = 0) -> Feeds:
        feeds = _make_tokens(batch, length, past + length, seed)
        # A decoder pads on the left, so the first queries of a padded row attend to no key.
        feeds["attention_mask"] = feeds["attention_mask"][:, ::-1].copy()
        for index, name in enumerate(caches):
            feeds[f"past_{name}"] = make_normal(batch, key_heads, past, size, seed=seed + index)
        return feeds

    return TinyModel(g.build_model(logits=logits, **present), make_feeds)


TINY_MODELS: dict[str, Callable[..., TinyModel]] = {
    build.__name__.removeprefix("build_"): build
    for build in (build_bert, build_resnet, build_whisper_encoder, build_llama_step)
}
