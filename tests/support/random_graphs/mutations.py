"""Mutations that add one or a few common operators, which every provider should support."""

import numpy as np
from onnx import TensorProto, helper

from tests.support.random_graphs.generator import FEED_COUNT, ONE, GraphGenerator, make_static_size

_DTYPES = (np.float32, np.float32, np.float64, np.float16, np.int64, np.int32, np.int8, np.bool_)


def add_unary(generator: GraphGenerator, x: str) -> str:
    if generator.get_dtype(x) == np.bool_:
        return generator.graph.Not(x)
    smooth = ("Tanh", "Sigmoid", "Erf", "Exp", "Softplus", "Sin", "LeakyRelu")
    options = (
        "Neg",
        "Abs",
        "Relu",
        *(smooth if generator.get_dtype(x) in (np.float32, np.float64) else ()),
    )
    return generator.graph.add_node(generator.draw_choice(options), x)


def _add_binary(generator: GraphGenerator, x: str) -> str:
    operands = generator.draw_permutation(
        [x, generator.draw_broadcast_operand(generator.get_shape(x), generator.get_dtype(x))]
    )
    options = {"b": ["And"], "i": ["Add", "Sub", "Mul", "Max", "Div", "Mod"]}
    op_type = generator.draw_choice(
        options.get(generator.get_dtype(x).kind, ["Add", "Add", "Sub", "Mul", "Min", "Max"])
    )
    return generator.make_binary_node(op_type, *operands)


def _add_scalar_binary(generator: GraphGenerator, x: str) -> str:
    """Add an operation with a constant that an algebraic rewrite might move, merge or drop."""
    if generator.get_dtype(x) == np.bool_:
        raise ValueError("the mutation requires a numeric input")
    is_float = generator.get_dtype(x).kind == "f"
    number = np.array(generator.draw_choice((2, 1, 0, -1, 0.5 if is_float else 3)), generator.get_dtype(x))
    op_type = generator.draw_choice(("Mul", "Mul", "Add", "Sub", "Max", "Min", "Div" if number else "Add"))
    return generator.graph.add_node(
        op_type, *((x, number) if op_type == "Div" else generator.draw_permutation([x, number]))
    )


def _add_where(generator: GraphGenerator, x: str) -> str:
    other = generator.draw_broadcast_operand(generator.get_shape(x), generator.get_dtype(x))
    if generator.get_dtype(x) == np.bool_ or generator.draw_boolean(0.5):
        return generator.graph.Where(generator.draw_broadcast_operand(generator.get_shape(x), np.bool_), x, other)
    generator.require_exact(x, other)
    return generator.graph.Where(
        generator.graph.add_node(generator.draw_choice(("Less", "Equal")), x, other), other, generator.graph.Neg(x)
    )


def _add_cast(generator: GraphGenerator, x: str) -> str:
    dtype = np.dtype(generator.draw_choice(_DTYPES) if generator.get_dtype(x) == np.float32 else np.float32)
    if dtype not in (np.float32, np.float64):
        generator.require_exact(x)
        if not all(np.isfinite(array).all() for array in generator.arrays[x]):
            raise ValueError("casting NaN to an integer is undefined")
    return generator.graph.Cast(x, to=helper.np_dtype_to_tensor_dtype(dtype))


def _add_transpose(generator: GraphGenerator, x: str) -> str:
    return generator.graph.Transpose(x, perm=generator.draw_permutation(range(len(generator.get_shape(x)))) or None)


def _add_reshape(generator: GraphGenerator, x: str) -> str:
    g, axis = generator.graph, generator.draw_axis(x)
    leading_sizes, trailing_sizes = g.Shape(x, end=axis), g.Shape(x, start=axis + generator.draw_choice((1, 2)))
    middle = generator.draw_choice(([-1], [-1, 2], [2, -1], [3, -1], [-1, 4], [1, -1], [-1, 8]))
    return g.Reshape(x, g.Concat(leading_sizes, middle, trailing_sizes, axis=0))


def _add_flatten_or_reshape(generator: GraphGenerator, x: str) -> str:
    if generator.draw_boolean(0.5):
        return generator.graph.Flatten(x, axis=generator.draw_signed_axis(generator.draw_axis(x), x))
    return generator.graph.Reshape(x, generator.graph.Shape(_add_transpose(generator, x)), allowzero=1)


def _add_tile_or_expand(generator: GraphGenerator, x: str) -> str:
    if generator.draw_boolean(0.4):
        return generator.graph.Tile(
            x, np.array([generator.draw_choice((1, 1, 2, 3)) for _ in generator.get_shape(x)], np.int64)
        )
    axis = generator.draw_integer(len(generator.get_shape(x)) + 1)
    like = generator.draw_operand([generator.draw_size(), *[ONE] * (len(generator.get_shape(x)) - axis)])
    return generator.graph.Expand(generator.graph.Unsqueeze(x, [axis]), generator.graph.Shape(like))


def _add_slice(generator: GraphGenerator, x: str) -> str:
    axis = generator.draw_signed_axis(generator.draw_axis(x), x)
    if generator.draw_boolean(0.2):
        return generator.draw_choice(generator.graph.Split(x, axis=axis, num_outputs=2, outputs=2))
    step = generator.draw_choice((1, 1, 2, 3, -1, -2))
    starts = generator.add_input_or_weight(
        [np.array([generator.draw_choice((0, 0, 1, 2, -3, -9))]) for _ in range(FEED_COUNT)]
    )
    ends = [generator.draw_choice((-1, 5, 2**63 - 1, 2**63 - 1))]
    return generator.graph.Slice(x, *(starts, ends)[:: 1 if step > 0 else -1], [axis], [step])


def _add_concat(generator: GraphGenerator, x: str) -> str:
    axis, shape, parts = generator.draw_axis(x), generator.get_shape(x), [x]
    for _ in range(generator.draw_choice((1, 1, 2, 3))):
        shape[axis] = generator.draw_size()
        is_new = generator.draw_boolean(0.5)
        parts.append(
            generator.draw_operand(shape, generator.get_dtype(x))
            if is_new
            else generator.draw_choice((x, generator.draw_choice([x, *generator.results])))
        )
    return generator.graph.Concat(*generator.draw_permutation(parts), axis=generator.draw_signed_axis(axis, x))


def _add_pad(generator: GraphGenerator, x: str) -> str:
    mode = generator.draw_choice(("constant", "constant", "constant", "edge", "reflect", "wrap"))
    widths = (0, 0, 1, 2, -1) if mode == "constant" else (0, 0, 1)
    if mode != "constant" and any(0 in size for size in generator.get_shape(x)):
        raise ValueError("an empty axis has no edge to repeat")
    fill = np.array(generator.draw_choice((0, 0, 1)), generator.get_dtype(x))
    return generator.graph.Pad(
        x, np.array([generator.draw_choice(widths) for _ in generator.get_shape(x) * 2], np.int64), fill, mode=mode
    )


def _add_gather(generator: GraphGenerator, x: str) -> str:
    axis, by_element = generator.draw_signed_axis(generator.draw_axis(x), x), generator.draw_boolean(0.3)
    shape = (
        generator.get_shape(x)
        if by_element
        else [generator.draw_size() for _ in range(generator.draw_choice((0, 1, 1, 2)))]
    )
    indices = [
        np.asarray(generator.graph.rng.integers(-limit, limit, [size[feed_index] for size in shape]))
        for feed_index, limit in enumerate(generator.get_shape(x)[axis])
    ]
    return generator.graph.add_node(
        "GatherElements" if by_element else "Gather", x, generator.add_input_or_weight(indices), axis=axis
    )


def _add_reduction(generator: GraphGenerator, x: str) -> str:
    if generator.get_dtype(x) in (np.bool_, np.float16):
        raise ValueError("one rounding of float16 exceeds the tolerance, and bool has no sum")
    axes = [generator.draw_signed_axis(axis, x) for axis in sorted({generator.draw_axis(x), generator.draw_axis(x)})]
    keepdims = generator.draw_choice((0, 1, 1))
    if generator.draw_boolean(0.1):
        generator.require_exact(x)
        return generator.graph.ArgMax(x, axis=axes[0], keepdims=keepdims)
    if generator.get_dtype(x) == np.int8:
        return generator.graph.ReduceMin(x, axes, keepdims=keepdims)
    kinds = ("Sum", "Max", "Min", *(("Mean", "Mean", "L2") if generator.get_dtype(x).kind == "f" else ()))
    return generator.graph.add_node(f"Reduce{generator.draw_choice(kinds)}", x, axes, keepdims=keepdims)


def _add_normalization(generator: GraphGenerator, x: str) -> str:
    shape, axis = generator.get_float32_shape(x), generator.draw_signed_axis(generator.draw_axis(x), x)
    if generator.draw_boolean(0.6):
        return generator.graph.add_node(generator.draw_choice(("Softmax", "LogSoftmax")), x, axis=axis)
    return generator.graph.LayerNormalization(x, generator.draw_operand(shape[axis:]), axis=axis, epsilon=0.1)


def _add_matmul(generator: GraphGenerator, x: str) -> str:
    shape = generator.get_float32_shape(x)
    batch = generator.draw_broadcast_shape(shape[:-2]) if generator.draw_boolean(0.4) else []
    match generator.draw_choice(("right", "right", "right", "left", "vector", "itself")):
        case "right":
            return generator.graph.MatMul(
                x, generator.draw_operand([*batch, shape[-1], generator.draw_size()], scale=0.3)
            )
        case "left":
            return generator.graph.MatMul(
                generator.draw_operand([*batch, generator.draw_size(), shape[-2]], scale=0.3), x
            )
        case "vector":
            return generator.graph.MatMul(x, generator.draw_operand(shape[-1:], scale=0.3))
    return generator.graph.MatMul(x, generator.graph.Mul(swap_last_axes(generator, x, len(shape)), 0.25))


def swap_last_axes(generator: GraphGenerator, x: str, rank: int) -> str:
    return generator.graph.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _add_convolution_or_pool(generator: GraphGenerator, x: str) -> str:
    _, channels, _, *rest = generator.get_float32_shape(x)
    kernel_shape = [generator.draw_choice((1, 2, 3)) for _ in range(1 + len(rest))]
    attributes = {
        "kernel_shape": kernel_shape,
        "strides": [generator.draw_choice((1, 1, 2)) for _ in kernel_shape],
        "pads": [generator.draw_integer(n) for n in kernel_shape * 2],
    }
    if generator.draw_boolean(0.3):
        return generator.graph.add_node(
            generator.draw_choice(("MaxPool", "AveragePool")), x, ceil_mode=generator.draw_choice((0, 1)), **attributes
        )
    count = max(channels[0], 1)
    group = generator.draw_choice([n for n in (1, 1, 2, 3, count) if count % n == 0])
    filters_per_group, dilations = (
        generator.draw_choice((1, 1, 2, 5, 17)),
        [generator.draw_choice((1, 1, 2)) for _ in kernel_shape],
    )
    attributes |= {"group": group, "dilations": dilations}
    if generator.draw_boolean(0.25):
        return generator.graph.ConvTranspose(
            x, generator.graph.add_weight(count, filters_per_group, *kernel_shape, scale=0.2), **attributes
        )
    filters = generator.draw_operand(
        [make_static_size(n) for n in (group * filters_per_group, count // group, *kernel_shape)], scale=0.2
    )
    return generator.graph.Conv(
        x, filters, generator.draw_choice((None, generator.graph.add_weight(group * filters_per_group))), **attributes
    )


def _add_attention(generator: GraphGenerator, x: str) -> str:
    """Add attention, or a near miss that differs from it in one respect."""
    g, (*batch, queries, head_size), keys = generator.graph, generator.get_float32_shape(x), generator.draw_size()
    if generator.draw_boolean(0.4):
        keys, key, value = queries, x, x
    else:
        key = generator.draw_operand([*generator.draw_broadcast_shape(batch), keys, head_size])
        value = generator.draw_operand([*generator.draw_broadcast_shape(batch), keys, generator.draw_size()])
    key = swap_last_axes(generator, key, len(generator.get_shape(key)))
    scores, shape = g.MatMul(g.Mul(x, 0.25), key), [*batch, queries, keys]
    number = generator.draw_choice((0.5, 0.25, -0.5, 2.0))
    changes = (
        lambda: g.Add(scores, generator.draw_broadcast_operand(shape)),
        lambda: g.Where(generator.draw_broadcast_operand(shape, np.bool_), scores, -1e4),
        lambda: g.add_node(generator.draw_choice(("Mul", "Mul", "Div", "Add", "Max")), scores, number),
        lambda: g.add_node(generator.draw_choice(("Mul", "Sub", "Min")), number, scores),
        lambda: g.Mul(g.Tanh(scores), scores),
        lambda: g.Sub(scores, g.ReduceMax(scores, [generator.draw_choice((-1, -2))])),
        lambda: g.Trilu(scores, upper=0),
        lambda: g.Add(scores, g.Cast(g.Shape(x, start=-1), to=TensorProto.FLOAT)),
        lambda: g.Slice(scores, [-1], [-(2**62)], [generator.draw_choice((-1, -2))], [-1]),
        lambda: swap_last_axes(generator, scores, len(shape)),
        lambda: g.Slice(g.Pad(scores, [1, 0], None, [-1]), [0], [-1], [-1]),
    )
    for _ in range(generator.draw_choice((0, 1, 1, 2, 3))):
        scores = generator.draw_choice(changes)()
    weights = g.Softmax(scores, axis=generator.draw_choice((-1, -1, -1, -1, -2)))
    if generator.draw_boolean(0.3):
        weights = g.Where(g.IsNaN(weights), 0.0, weights)
    result = g.MatMul(swap_last_axes(generator, weights, len(shape)) if generator.draw_boolean(0.1) else weights, value)
    return g.Add(result, g.ReduceMax(weights, [-1])) if generator.draw_boolean(0.1) else result


MUTATIONS = (
    *(
        add_unary,
        add_unary,
        _add_binary,
        _add_binary,
        _add_binary,
        _add_scalar_binary,
        _add_scalar_binary,
        _add_where,
        _add_cast,
    ),
    *(
        _add_transpose,
        _add_transpose,
        _add_reshape,
        _add_flatten_or_reshape,
        _add_tile_or_expand,
        _add_slice,
        _add_concat,
        _add_pad,
        _add_gather,
    ),
    *(
        _add_reduction,
        _add_reduction,
        _add_normalization,
        _add_matmul,
        _add_matmul,
        _add_convolution_or_pool,
        _add_convolution_or_pool,
        _add_attention,
    ),
)
