"""Mutations that add a pattern that a fusion or a specialized kernel matches, or a near miss of it."""

import math

import numpy as np
import onnx
from onnx import TensorProto

from tests.support.random_graphs.generator import ONE, SIZES, GraphGenerator, Size, make_static_size
from tests.support.random_graphs.mutations import swap_last_axes

_MICROSOFT = "com.microsoft"
_REDUCTION_SIZES = (3, 4, 8, 16, 20, 33, 64)


def _has_static_size(generator: GraphGenerator, x: str, axis: int) -> bool:
    size = generator.get_shape(x)[axis]
    return generator.get_dtype(x) == np.float32 and size == make_static_size(max(size[0], 1))


def _draw_matmul_input(generator: GraphGenerator, x: str, reduction_sizes=_REDUCTION_SIZES) -> tuple[str, int]:
    """Return a left operand for a matmul by a weight, and its reduction size."""
    if len(generator.get_shape(x)) < 2 or not _has_static_size(generator, x, -1) or generator.draw_boolean(0.4):
        leading = [generator.draw_size() for _ in range(generator.draw_choice((1, 2)))]
        x = generator.draw_input([*leading, make_static_size(generator.draw_choice(reduction_sizes))])
    return x, generator.get_shape(x)[-1][0]


def _draw_image(
    generator: GraphGenerator, x: str, channels=(1, 3, 8, 16, 17), sides=(1, 3, 6, 9, 17)
) -> tuple[str, int]:
    if len(generator.get_shape(x)) != 4 or not _has_static_size(generator, x, 1) or generator.draw_boolean(0.4):
        x = generator.draw_input(
            [
                generator.draw_size((1, 1, 2)),
                make_static_size(generator.draw_choice(channels)),
                generator.draw_size(sides),
                generator.draw_size(sides),
            ]
        )
    return x, generator.get_shape(x)[1][0]


def _draw_weight(generator: GraphGenerator, *shape: int, reduction_size: int) -> str:
    """Add a weight. Some are exact in float16, and so are packed as float16."""
    values = generator.graph.rng.normal(0, reduction_size**-0.5, shape)
    if generator.draw_boolean(0.2):
        return generator.graph.Cast(values.astype(np.float16), to=TensorProto.FLOAT)
    return generator.graph.add_constant(values.astype(np.float32))


def _add_convolution(
    generator: GraphGenerator, x: str, channels: int, filters: int, kernel_size=(1, 1), **attributes
) -> str:
    reduction_size = channels // attributes.get("group", 1)
    weights = _draw_weight(
        generator, filters, reduction_size, *kernel_size, reduction_size=reduction_size * math.prod(kernel_size)
    )
    return generator.graph.Conv(
        x, weights, generator.graph.add_weight(filters) if generator.draw_boolean(0.6) else None, **attributes
    )


def _add_gelu(generator: GraphGenerator, x: str) -> str:
    g, root = generator.graph, generator.draw_choice((math.sqrt(2), 1.5))
    alternatives = (
        lambda: g.Gelu(x, approximate=generator.draw_choice(("none", "tanh"))),
        lambda: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, root)), 1.0)), 0.5),
        lambda: g.Mul(g.Mul(0.5, x), g.Add(1.0, g.Erf(g.Mul(x, 1 / root)))),
        lambda: g.Mul(x, g.Add(g.Tanh(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715))), 1.0)),
        lambda: g.Mul(x, g.Sigmoid(g.Mul(x, 1.702))),
    )
    return generator.draw_choice(alternatives)()


def _add_epilogue(generator: GraphGenerator, x: str) -> str:
    """Append elementwise operators that can fuse into the preceding matmul."""
    g = generator.graph
    epilogues = (
        lambda: x,
        lambda: g.Relu(x),
        lambda: g.Clip(x, 0.0, 6.0),
        lambda: g.HardSwish(x),
        lambda: g.Add(g.Tanh(x), x),
        lambda: _add_gelu(generator, x),
    )
    return generator.draw_choice(epilogues)()


def _add_dense_layer(generator: GraphGenerator, x: str) -> str:
    g, (x, reduction_size), width = (
        generator.graph,
        _draw_matmul_input(generator, x),
        generator.draw_choice((*SIZES, 70)),
    )
    if len(generator.get_shape(x)) == 2 and generator.draw_boolean(0.5):
        bias, factors = (
            g.add_weight(width),
            {"alpha": generator.draw_choice((1.0, 0.5)), "beta": generator.draw_choice((1.0, -2.0))},
        )
        result = g.Gemm(
            x, _draw_weight(generator, width, reduction_size, reduction_size=reduction_size), bias, transB=1, **factors
        )
    else:
        result = g.MatMul(x, _draw_weight(generator, reduction_size, width, reduction_size=reduction_size))
    if generator.draw_boolean(0.5):
        result = g.Add(
            result, generator.draw_broadcast_operand([*generator.get_shape(x)[:-1], make_static_size(width)])
        )
    return _add_epilogue(generator, result)


def _add_sibling_matmuls(generator: GraphGenerator, x: str) -> str | list[str]:
    g, (x, reduction_size), width = generator.graph, _draw_matmul_input(generator, x), generator.draw_choice(SIZES)
    has_bias, results = generator.draw_boolean(0.5), []
    for _ in range(generator.draw_choice((2, 3, 3, 4))):
        own_width = generator.draw_choice(SIZES) if generator.draw_boolean(0.3) else width
        left = g.Neg(x) if generator.draw_boolean(0.1) else x
        result = g.MatMul(left, _draw_weight(generator, reduction_size, own_width, reduction_size=reduction_size))
        is_biased = has_bias != generator.draw_boolean(0.1)
        results.append(
            g.Add(result, g.add_weight(generator.draw_choice((own_width, own_width, 1)))) if is_biased else result
        )
    match generator.draw_choice(("apart", "gated", "joined")):
        case "gated":
            return [*results[2:], g.Mul(_add_epilogue(generator, results[0]), results[1])]
        case "joined":
            return g.Concat(*results, axis=-1)
    return results


def _add_decomposed_norm(generator: GraphGenerator, x: str) -> str:
    g, (x, reduction_size) = generator.graph, _draw_matmul_input(generator, x)
    scale = g.add_weight(reduction_size)
    if generator.draw_boolean(0.2):
        return g.RMSNormalization(x, scale, epsilon=0.1)

    def add_mean(value: str) -> str:
        return g.ReduceMean(value, [-2 if generator.draw_boolean(0.1) else -1])

    centred = x if generator.draw_boolean(0.3) else g.Sub(x, add_mean(x))
    squares = generator.draw_choice((lambda: g.Pow(centred, 2.0), lambda: g.Mul(centred, centred)))()
    root = g.Sqrt(g.Add(add_mean(squares), 0.1))
    unit = g.Mul(centred, g.Reciprocal(root)) if generator.draw_boolean(0.5) else g.Div(centred, root)
    return _add_epilogue(generator, g.Add(g.Mul(unit, scale), g.add_weight(reduction_size)))


def _draw_mask(generator: GraphGenerator, shape: list[Size]) -> str:
    """Add a mask that is True for attended keys. Padded, causal and random masks all have some fully masked rows."""
    *_, queries, keys = shape
    kind, mask = generator.draw_choice(("scattered", "causal", "padded")), []
    for feed_index, values in enumerate(generator.draw_arrays(generator.draw_choice((shape, shape[-2:])), np.bool_)):
        rows, columns = np.arange(queries[feed_index])[:, None], np.arange(keys[feed_index])
        if kind == "causal":
            values[...] = columns <= rows + keys[feed_index] - queries[feed_index]
        elif kind == "padded":
            values[...] = columns < generator.graph.rng.integers(keys[feed_index] + 1, size=(*values.shape[:-2], 1, 1))
        if generator.draw_boolean(0.4):
            values[..., :1, :] = False
        mask.append(values)
    return generator.add_input_or_weight(mask)


def _add_decoder_attention(generator: GraphGenerator, x: str) -> list[str]:
    """Add a decoder's attention, with grouped heads, a cache and a mask."""
    g, batch, queries, cached = (
        generator.graph,
        generator.draw_size((1, 2)),
        generator.draw_size(),
        generator.draw_size((*SIZES, 70, 140)),
    )
    groups, group_size, head_size = (
        generator.draw_choice((1, 2)),
        generator.draw_choice((1, 2, 3)),
        generator.draw_choice((4, 8, 16, 20, 64)),
    )
    query = generator.draw_input([batch, make_static_size(groups * group_size), queries, make_static_size(head_size)])

    def draw_key_value(length: Size) -> list[str]:
        return [
            generator.draw_input([batch, make_static_size(groups), length, make_static_size(head_size)]) for _ in "kv"
        ]

    new, past = draw_key_value(queries), draw_key_value(cached) if generator.draw_boolean(0.6) else []
    keys = tuple(map(sum, zip(queries, cached, strict=True))) if past else queries
    mask = _draw_mask(generator, [batch, ONE, queries, keys]) if generator.draw_boolean(0.7) else None
    if generator.draw_boolean(0.25):
        options = {"is_causal": generator.draw_choice((0, 1)), "softcap": generator.draw_choice((0.0, 0.0, 2.0))}
        return g.Attention(query, *new, mask, *past, outputs=1 + len(past), **options)

    def repeat_heads(heads: str) -> str:
        if groups == 1 and generator.draw_boolean(0.5):
            return heads
        if generator.draw_boolean(0.2):
            return g.Tile(heads, [1, group_size, 1, 1])
        shape = g.Concat(g.Shape(heads, end=1), [groups * group_size], g.Shape(heads, start=2), axis=0)
        return g.Reshape(g.Expand(g.Unsqueeze(heads, [2]), [group_size, 1, 1]), shape, allowzero=1)

    present = [g.Concat(*parts, axis=-2) for parts in zip(past, new, strict=False)]
    key, value = map(repeat_heads, present or new)
    key, scale = swap_last_axes(generator, key, 4), generator.draw_choice((1, 1, -1)) * head_size**-0.25
    if not past and groups == 1 and generator.draw_boolean(0.3):
        key = generator.draw_input([batch, ONE, make_static_size(head_size), keys])
    alternatives = (
        lambda: g.Mul(g.MatMul(query, key), scale * abs(scale)),
        lambda: g.Div(g.MatMul(query, key), 1 / (scale * abs(scale))),
        lambda: g.MatMul(g.Mul(query, scale), g.Mul(key, abs(scale))),
    )
    scores = generator.draw_choice(alternatives)()
    if mask:
        hidden = generator.draw_choice((-math.inf, float(np.finfo(np.float32).min)))
        is_added = generator.draw_boolean(0.5)
        scores = g.Add(scores, g.Where(mask, 0.0, hidden)) if is_added else g.Where(mask, scores, hidden)
    weights = g.Softmax(scores)
    if generator.draw_boolean(0.5):
        weights = g.Where(g.IsNaN(weights), generator.draw_choice((0.0, 0.0, 0.0, 0.25)), weights)
    result = g.MatMul(weights, value)
    return [*present, g.Transpose(result, perm=[0, 2, 1, 3]) if generator.draw_boolean(0.5) else result]


def _add_padded_convolution(generator: GraphGenerator, x: str) -> str:
    g, (x, channels) = generator.graph, _draw_image(generator, x)
    generator.require_nonempty(x)
    mode, fill = generator.draw_choice(("constant",) * 4 + ("edge",)), generator.draw_choice((0.0, 0.0, 0.0, 1.0))
    extra = generator.draw_boolean(0.1)
    top, left, bottom, right = (
        generator.draw_choice((0, 1, 1, 2, 2, -1 if mode == "constant" else 3)) for _ in range(4)
    )
    padded = g.Pad(x, [0, 0, top, left, 0, int(extra), bottom, right], fill, mode=mode)
    channels += extra
    group = generator.draw_choice((1, channels))
    filters = generator.draw_choice(SIZES) if group == 1 else channels
    conv_attributes = {
        "strides": [generator.draw_choice((1, 2))] * 2,
        "pads": [generator.draw_choice((0, 0, 1))] * 4,
        "group": group,
    }
    return _add_epilogue(
        generator,
        _add_convolution(generator, padded, channels, filters, (3, generator.draw_choice((3, 2))), **conv_attributes),
    )


def _add_wide_convolution(generator: GraphGenerator, x: str) -> str:
    """Add a convolution with enough channels and pixels for Winograd's method."""
    channels, filters, rank = (
        generator.draw_choice((32, 48, 64)),
        generator.draw_choice((32, 40, 64)),
        generator.draw_choice((1, 2, 2)),
    )
    image = generator.draw_input(
        [ONE, make_static_size(channels), *(generator.draw_size(range(9, 25)) for _ in range(rank))]
    )
    kernel_size, pads = (
        [generator.draw_choice((3, 3, 3, 5, 1)) for _ in range(rank)],
        [generator.draw_choice((0, 1, 1))] * 2 * rank,
    )
    near_miss = generator.draw_choice(
        ({}, {}, {}, {}, {"group": 2}, {"dilations": [2] * rank}, {"strides": [2] * rank})
    )
    return _add_epilogue(
        generator, _add_convolution(generator, image, channels, filters, kernel_size, pads=pads, **near_miss)
    )


def _add_stem_convolution(generator: GraphGenerator, x: str) -> str:
    """Add a convolution with many pixels and a small weight."""
    channels, kernel_size = generator.draw_choice((1, 3, 4, 8, 16)), generator.draw_choice((1, 3))
    image = generator.draw_input(
        [ONE, make_static_size(channels), generator.draw_size((30, 47)), generator.draw_size((35, 64))]
    )
    conv_attributes = {"pads": [kernel_size // 2] * 4, "strides": [generator.draw_choice((1, 1, 2))] * 2}
    return _add_epilogue(
        generator,
        _add_convolution(
            generator,
            image,
            channels,
            generator.draw_choice((2, 8, 12, 24)),
            (kernel_size, kernel_size),
            **conv_attributes,
        ),
    )


def _add_depthwise_convolution(generator: GraphGenerator, x: str) -> str:
    (x, channels), kernel_size = (
        _draw_image(generator, x, channels=(3, 8, 16, 17, 40)),
        generator.draw_choice((3, 3, 5)),
    )
    conv_attributes = {
        "pads": [kernel_size // 2] * 4,
        "strides": [generator.draw_choice((1, 1, 2))] * 2,
        "group": channels,
    }
    filters = channels * generator.draw_choice((1, 1, 1, 2))
    result = _add_epilogue(
        generator, _add_convolution(generator, x, channels, filters, (kernel_size, kernel_size), **conv_attributes)
    )
    return (
        _add_convolution(generator, result, filters, generator.draw_choice(SIZES))
        if generator.draw_boolean(0.4)
        else result
    )


def _add_channel_groups(generator: GraphGenerator, x: str) -> str:
    """Add small groups, channel shuffles and an exported GroupNorm, which permute or stride over channels."""
    g, (x, channels) = generator.graph, _draw_image(generator, x)
    generator.require_nonempty(x)
    groups, group_size = generator.draw_choice((2, 3, 4, 5, 16)), generator.draw_choice((1, 2, 3, 4, 8, 16))
    width = groups * group_size

    def shuffle_channels(y: str) -> str:
        parts = g.Reshape(y, g.Concat([0, groups, group_size], g.Shape(y, start=2), axis=0))
        return g.Reshape(g.Transpose(parts, perm=[0, 2, 1, 3, 4]), g.Shape(y))

    def normalize_groups(y: str) -> str:
        rows, affine = g.Reshape(y, [0, groups, -1]), (g.add_weight(groups) for _ in range(2))
        return g.Reshape(g.InstanceNormalization(rows, *affine, epsilon=0.1), g.Shape(y))

    def convolve_groups(y: str) -> str:
        kernel_size = generator.draw_choice((1, 3, 3))
        conv_attributes = {"pads": [kernel_size // 2] * 4, "strides": [generator.draw_choice((1, 1, 2))] * 2}
        return _add_convolution(
            generator,
            y,
            width,
            width,
            (kernel_size, kernel_size),
            group=generator.draw_choice((groups, width)),
            **conv_attributes,
        )

    result = _add_convolution(generator, x, channels, width)
    for _ in range(generator.draw_choice((1, 2, 3))):
        result = generator.draw_choice((shuffle_channels, normalize_groups, convolve_groups))(result)
    return (
        _add_convolution(generator, result, width, generator.draw_choice(SIZES))
        if generator.draw_boolean(0.5)
        else result
    )


def _add_squeeze_excite(generator: GraphGenerator, x: str) -> str:
    g, (x, channels), narrow = generator.graph, _draw_image(generator, x), generator.draw_choice((1, 4))
    generator.require_nonempty(x)
    means = g.ReduceMean(x, [2, 3]) if generator.draw_boolean(0.5) else g.GlobalAveragePool(x)
    gate = _add_convolution(generator, g.Relu(_add_convolution(generator, means, channels, narrow)), narrow, channels)
    result = g.Mul(x, g.add_node(generator.draw_choice(("Sigmoid", "HardSigmoid")), gate))
    return (
        _add_convolution(generator, result, channels, generator.draw_choice(SIZES))
        if generator.draw_boolean(0.5)
        else result
    )


def _add_channel_concat(generator: GraphGenerator, x: str) -> str:
    """Add a Concat whose producers can write directly into its result."""
    g, (x, channels) = generator.graph, _draw_image(generator, x)
    widths = [generator.draw_choice((8, 8, 9, 16, 7)) for _ in range(2)]
    parts = [g.Relu(_add_convolution(generator, x, channels, width)) for width in widths]
    if generator.draw_boolean(0.3):
        third = generator.draw_choice(
            (lambda: parts[0], lambda: g.MaxPool(parts[0], kernel_shape=[3, 3], pads=[1] * 4))
        )
        parts, widths = [*parts, third()], [*widths, widths[0]]
    return _add_convolution(generator, g.Concat(*parts, axis=1), sum(widths), generator.draw_choice(SIZES))


def _draw_quantized_weight(generator: GraphGenerator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an 8-bit weight and its zero point."""
    dtype = generator.draw_choice((np.int8, np.int8, np.uint8))
    middle = 128 * (dtype is np.uint8)
    quantized_values = generator.graph.rng.integers(middle - 128, middle + 128, shape, dtype)
    return quantized_values, np.array(middle + generator.draw_choice((0, 0, 5)), dtype)


def _add_quantized_matmul(generator: GraphGenerator, x: str) -> str:
    g, is_image, width = generator.graph, generator.draw_boolean(0.3), generator.draw_choice(SIZES)
    x, reduction_size = _draw_image(generator, x) if is_image else _draw_matmul_input(generator, x)
    generator.require_exact(x)
    kernel_size = generator.draw_choice((1, 3))
    weights, weight_zero = _draw_quantized_weight(
        generator, *((width, reduction_size, kernel_size, kernel_size) if is_image else (reduction_size, width))
    )
    conv_attributes = {"pads": [kernel_size // 2] * 4} if is_image else {}
    if generator.draw_boolean(0.5):
        generator.require_nonempty(x)
        quantized_values, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
    else:
        scale, zero = 0.03125, generator.draw_choice((np.uint8(128), np.int8(-3)))
        quantized_values = g.QuantizeLinear(x, scale, zero)
    if generator.draw_boolean(0.5):
        op_type = "ConvInteger" if is_image else "MatMulInteger"
        sums = g.add_node(op_type, quantized_values, weights, zero, weight_zero, **conv_attributes)
        return _add_epilogue(generator, g.Mul(g.Cast(sums, to=TensorProto.FLOAT), g.Mul(scale, 0.002)))
    axis = generator.draw_choice((0, 1))
    count = weights.shape[axis : axis + generator.draw_choice((0, 1))]
    scales = g.rng.uniform(0.001, 0.003, count).astype(np.float32)
    right = g.DequantizeLinear(weights, scales, np.full(count, weight_zero), axis=axis)
    left = g.DequantizeLinear(quantized_values, scale, zero)
    return _add_epilogue(generator, g.add_node("Conv" if is_image else "MatMul", left, right, **conv_attributes))


def _add_matmul_nbits(generator: GraphGenerator, x: str) -> str:
    g, (x, reduction_size), width = (
        generator.graph,
        _draw_matmul_input(generator, x, (16, 20, 32, 64, 96, 300)),
        generator.draw_choice((*SIZES, 70)),
    )
    bits, block = generator.draw_choice((4, 4, 8, 2)), generator.draw_choice((16, 32, 128))
    blocks = -(-reduction_size // block)
    quantized_values = g.rng.integers(256, size=(width, blocks, block * bits // 8), dtype=np.uint8)
    scales = (g.rng.uniform(0.2, 1, (width, blocks)) / 2**bits).astype(np.float32)
    zeros = g.rng.integers(256, size=(width, -(-blocks * bits // 8)), dtype=np.uint8)
    sizes = {"K": reduction_size, "N": width, "bits": bits, "block_size": block}
    result = g.MatMulNBits(
        x, quantized_values, scales, generator.draw_choice((None, zeros)), domain=_MICROSOFT, **sizes
    )
    return _add_epilogue(generator, result)


def _add_rnn(generator: GraphGenerator, x: str) -> str | list[str]:
    g, (x, width), hidden = generator.graph, _draw_matmul_input(generator, x), generator.draw_choice(SIZES)
    steps, batch, _ = generator.get_shape(x)
    op_type, gates = generator.draw_choice((("LSTM", 4), ("GRU", 3), ("RNN", 1)))
    direction, directions = generator.draw_choice((("forward", 1), ("reverse", 1), ("bidirectional", 2)))
    weights = [g.add_weight(directions, gates * hidden, n, scale=0.1) for n in (width, hidden)]
    bias = g.add_weight(directions, 2 * gates * hidden) if generator.draw_boolean(0.5) else None
    lengths = start = None
    if generator.draw_boolean(0.3):
        drawn = [g.rng.integers(1, n + 1, size, np.int32) for n, size in zip(steps, batch, strict=True)]
        lengths = generator.add_input_or_weight(drawn)
    if generator.draw_boolean(0.3):
        start = generator.draw_operand([make_static_size(directions), batch, make_static_size(hidden)])
    options = {"hidden_size": hidden, "direction": direction, "outputs": generator.draw_choice((1, 2))}
    return g.add_node(op_type, x, *weights, bias, lengths, start, **options)


def _add_scatter(generator: GraphGenerator, x: str) -> str:
    shape, axis = generator.get_float32_shape(x), generator.draw_signed_axis(generator.draw_axis(x), x)
    limits, shape[axis] = shape[axis], generator.draw_size()
    indices = [generator.graph.rng.integers(-n, n, [size[i] for size in shape]) for i, n in enumerate(limits)]
    reduction = generator.draw_choice(("add", "mul", "max", "min"))
    return generator.graph.ScatterElements(
        x, generator.add_input_or_weight(indices), generator.draw_operand(shape), axis=axis, reduction=reduction
    )


def _add_control_flow(generator: GraphGenerator, x: str) -> str | list[str]:
    g, partner = generator.graph, generator.draw_broadcast_operand(generator.get_float32_shape(x))
    generator.require_nonempty(x, partner)  # A Loop over an empty tensor is not compiled.
    other = g.Neg(partner)
    start, tag = g.Add(x, other), f"b{len(g.nodes)}_"

    def parse_graph(text: str) -> onnx.GraphProto:
        return onnx.parser.parse_graph("g " + text.replace("$", tag))

    step = generator.draw_choice(("Tanh", "Sin", "Softmax"))
    step = step if len(generator.get_shape(x)) > 1 else "Tanh"  # A body that never runs must be valid too.
    match generator.draw_choice(("If", "Loop", "Scan")):
        case "Loop":
            body = parse_graph(
                f"""(int64 $i, bool $c, float[] $v) => (bool $d, float[] $w) {{
                    $d = Identity($c)  $t = {step}($v)  $w = Sub($t, {other})
                }}"""
            )
            trip_count = generator.add_input_or_weight([np.array(generator.draw_choice((0, 1, 4))) for _ in ONE])
            return g.Loop(trip_count, "", start, body=body)
        case "Scan":
            body = parse_graph(
                f"""(float[] $v, float[] $x) => (float[] $w, float[] $y) {{
                    $t = {step}($v)  $w = Add($t, $x)  $y = Mul($t, $x)
                }}"""
            )
            axis = (
                generator.draw_signed_axis(generator.draw_axis(x), x)
                if len(generator.get_shape(partner)) <= len(generator.get_shape(x))
                else 0
            )
            directions = {f"scan_{kind}_directions": [generator.draw_choice((0, 1))] for kind in ("input", "output")}
            options = {"body": body, "num_scan_inputs": 1, "scan_input_axes": [axis], **directions}
            return g.Scan(g.Gather(start, 0, axis=axis), start, outputs=2, **options)
    branches = {
        name: parse_graph(f"() => (float[] $y) {{ $y = {op_type}({start}) }}")
        for name, op_type in (("then_branch", step), ("else_branch", "Abs"))
    }
    return g.If(g.Less(g.Gather(g.Shape(x), generator.draw_axis(x)), 5), **branches)


def _add_large_integer_operator(generator: GraphGenerator, x: str) -> str:
    """Use integers that a float cannot represent exactly, and ones near the limits of their dtype."""
    g, dtype, shape = generator.graph, generator.draw_choice((np.int64, np.int64, np.int32)), generator.get_shape(x)
    top = int(np.iinfo(dtype).max)
    boundary_values = np.array([0, 2**24, -(2**24), math.isqrt(top), top // 1024, top - 9, 9 - top], dtype)

    def draw_large_integers(sizes: list[Size]) -> str:
        small = [np.clip(values, -9, 9) for values in generator.draw_arrays(sizes, dtype)]
        return generator.add_input_or_weight([np.asarray(v + g.rng.choice(boundary_values, v.shape)) for v in small])

    a, b = draw_large_integers(shape), draw_large_integers(generator.draw_broadcast_shape(shape))
    results = (
        lambda: generator.make_binary_node(
            generator.draw_choice(("Add", "Sub", "Mul", "Div", "Mod", "Max", "Less", "Equal")), a, b
        ),
        lambda: g.Div(a, np.array(generator.draw_choice((3, -7, 2**20)), dtype)),
        lambda: g.Mod(a, np.array(generator.draw_choice((3, -7, 2**20)), dtype), fmod=generator.draw_choice((0, 1))),
        lambda: g.Cast(a, to=generator.draw_choice((TensorProto.INT32, TensorProto.INT64, TensorProto.INT8))),
        lambda: g.Mul(g.Cast(a, to=TensorProto.FLOAT), 1 / top),
        lambda: g.CumSum(a, generator.draw_axis(x)),
        lambda: g.Clip(a, np.array(-top // 1024 - 1, dtype), np.array(top - 7, dtype)),
    )
    return generator.draw_choice(results)()


def _add_long_axis_operator(generator: GraphGenerator, x: str) -> str:
    """Use an axis long enough for multithreading and split reductions."""
    g, long = generator.graph, generator.draw_size((2100, 4099))
    x = generator.draw_input(generator.draw_permutation([long, make_static_size(generator.draw_choice((16, 17, 24)))]))
    axes = generator.draw_choice(([0], [1], [0, 1]))
    uses = (
        lambda: g.add_node(generator.draw_choice(("ReduceMean", "ReduceMax")), x, axes),
        lambda: g.Sub(x, g.ReduceMean(x, axes)),
        lambda: g.Transpose(x),
        lambda: g.Softmax(x, axis=axes[0]),
        lambda: g.MatMul(g.Transpose(x), g.Mul(x, 0.002)),
    )
    return generator.draw_choice(uses)()


def _add_large_matmul(generator: GraphGenerator, x: str) -> str:
    """Add a matmul large enough for the paired GEMM and blocking along K, with rows that pairing must reject."""
    g, reduction_size, width = (
        generator.graph,
        generator.draw_choice((127, 128, 130, 200, 800)),
        generator.draw_choice((120, 128, 190)),
    )
    is_image = reduction_size < 800 and generator.draw_boolean(0.3)
    pixels = [generator.draw_size((6, 7)), generator.draw_size((5, 11))] if is_image else []
    leading = ONE if is_image else generator.draw_size((1, 29, 30, 61, 120))
    arrays = generator.draw_arrays([leading, make_static_size(reduction_size), *pixels])
    for rows in (np.moveaxis(array, 1, -1) for array in arrays):
        rows *= g.rng.choice((1, 1, 1, 0, 1e-20, 1e-3, 4), (*rows.shape[:-1], 1))
        rows[g.rng.random(rows.shape[:-1]) < 0.1, g.rng.integers(reduction_size)] = 40
    x = generator.add_input(arrays, [1 if is_image else None, reduction_size, *[None] * len(pixels)])
    if is_image:
        kernel_size = generator.draw_choice((1, 3))
        return _add_epilogue(
            generator,
            _add_convolution(
                generator, x, reduction_size, width, (kernel_size, kernel_size), pads=[kernel_size // 2] * 4
            ),
        )
    return _add_epilogue(
        generator, g.MatMul(x, _draw_weight(generator, reduction_size, width, reduction_size=reduction_size))
    )


def _add_large_pool(generator: GraphGenerator, x: str) -> str:
    x, _ = _draw_image(generator, x, sides=(7, 9, 17, 40))
    kernel_size = [generator.draw_choice((5, 5, 7, 2)) for _ in range(2)]
    conv_attributes = {
        "pads": [generator.draw_integer(n) for n in kernel_size * 2],
        "strides": [generator.draw_choice((1, 1, 2, 3))] * 2,
    }
    if generator.draw_boolean(0.5):
        return generator.graph.MaxPool(x, kernel_shape=kernel_size, **conv_attributes)
    return generator.graph.AveragePool(
        x, kernel_shape=kernel_size, count_include_pad=generator.draw_choice((0, 1)), **conv_attributes
    )


def _add_image_operator(generator: GraphGenerator, x: str) -> str:
    g, (x, channels) = generator.graph, _draw_image(generator, x, channels=(4, 8, 12))
    generator.require_nonempty(x)

    def draw_per_channel(count: int) -> list[np.ndarray]:
        return [g.rng.uniform(0.5, 1.5, channels).astype(np.float32) for _ in range(count)]

    scales = [1.0, 1.0, generator.draw_choice((2.0, 0.5, 1.5)), generator.draw_choice((2.0, 1.0, 3.0))]
    equations = ("nchw,ck->nkhw", "nchw,ck->wkn")
    operators = (
        lambda: g.BatchNormalization(x, *draw_per_channel(4)),
        lambda: g.InstanceNormalization(x, *draw_per_channel(2), epsilon=0.1),
        lambda: g.GroupNormalization(x, *draw_per_channel(2), num_groups=2, epsilon=0.1),
        lambda: g.LRN(x, size=3, alpha=0.5),
        lambda: g.Resize(x, None, scales, mode="nearest"),
        lambda: g.Resize(x, None, scales, mode=generator.draw_choice(("linear", "cubic"))),
        lambda: g.DepthToSpace(x, blocksize=2, mode=generator.draw_choice(("DCR", "CRD"))),
        lambda: g.PRelu(x, g.add_weight(channels, 1, 1)),
        lambda: g.GlobalMaxPool(x),
        lambda: g.Einsum(x, g.add_weight(channels, 5), equation=generator.draw_choice(equations)),
    )
    return generator.draw_choice(operators)()


def _add_axis_operator(generator: GraphGenerator, x: str) -> str | list[str]:
    g, shape, axis = (
        generator.graph,
        generator.get_float32_shape(x),
        generator.draw_signed_axis(generator.draw_axis(x), x),
    )

    def add_top_k() -> list[str]:
        generator.require_exact(x)
        count = generator.add_input_or_weight([np.array([generator.draw_integer(size + 1)]) for size in shape[axis]])
        return g.TopK(x, count, axis=axis, largest=generator.draw_choice((1, 0)), outputs=2)

    def draw_row_indices() -> str:
        return generator.add_input_or_weight([g.rng.integers(-size, size, (2, 1)) for size in shape[0]])

    operators = (
        add_top_k,
        add_top_k,
        lambda: g.CumSum(x, axis, reverse=generator.draw_choice((0, 1)), exclusive=generator.draw_choice((0, 1))),
        lambda: g.add_node(generator.draw_choice(("ReduceLogSumExp", "ReduceL1", "ReduceSumSquare")), x, [axis]),
        lambda: g.GatherND(x, draw_row_indices()),
        lambda: g.ScatterND(
            x, draw_row_indices(), generator.draw_operand([make_static_size(2), *shape[1:]]), reduction="add"
        ),
    )
    return generator.draw_choice(operators)()


PATTERNS = (
    *(
        _add_dense_layer,
        _add_sibling_matmuls,
        _add_decomposed_norm,
        _add_decoder_attention,
        _add_decoder_attention,
    ),
    *(
        _add_padded_convolution,
        _add_wide_convolution,
        _add_stem_convolution,
        _add_depthwise_convolution,
        _add_squeeze_excite,
        _add_channel_concat,
    ),
    *(_add_quantized_matmul, _add_quantized_matmul, _add_matmul_nbits, _add_rnn, _add_scatter),
    *(
        _add_control_flow,
        _add_large_integer_operator,
        _add_long_axis_operator,
        _add_large_matmul,
        _add_large_pool,
    ),
    *(_add_image_operator, _add_axis_operator, _add_channel_groups),
)
