"""Shape rules of the operators that query, create or rearrange shapes."""

from collections.abc import Sequence
from typing import Any

from partita.ir.dims import Dim, Expr, Shape, may_equal
from partita.ir.value_info import ValueInfo, get_elements, get_scalar
from partita.operators.geometry import shape_ops
from partita.operators.inference.registry import register_rule


@register_rule("Shape")
def shape(x: ValueInfo, *, start: int = 0, end: int | None = None) -> Shape:
    return (len(x.dims[start:end]),)


@register_rule("Size")
def size(x: ValueInfo) -> Shape:
    return ()


@register_rule("Reshape", since=5, shape_inputs=[1])
def reshape(x: ValueInfo, shape: ValueInfo, *, allowzero: int = 0) -> Shape:
    return shape_ops.resolve_reshape(x.dims, shape, allowzero)


@register_rule("Flatten")
def flatten(x: ValueInfo, *, axis: int) -> Shape:
    return shape_ops.flatten_shape(x.dims, axis)


@register_rule("Squeeze", shape_inputs=[1])
def squeeze(x: ValueInfo, axes: Any = None) -> Shape:
    return shape_ops.squeeze_shape(x.dims, axes)


@register_rule("Unsqueeze", shape_inputs=[1])
def unsqueeze(x: ValueInfo, axes: Any) -> Shape:
    return shape_ops.unsqueeze_shape(x.dims, axes)


@register_rule("Transpose")
def transpose(x: ValueInfo, *, perm: Any = None) -> Shape:
    return tuple(x.dims[axis] for axis in shape_ops.get_permutation(x.rank, perm))


@register_rule("Expand", shape_inputs=[1])
def expand(x: ValueInfo, shape: ValueInfo) -> Shape:
    return shape_ops.broadcast_shapes(x.dims, tuple(get_elements(shape)))


@register_rule("ConstantOfShape", shape_inputs=[0])
def constant_of_shape(shape: ValueInfo, **_: Any) -> Shape:
    return tuple(get_elements(shape))


@register_rule("Tile", since=6, shape_inputs=[1])
def tile(x: ValueInfo, repeats: ValueInfo) -> Shape:
    return tuple(dim * count for dim, count in zip(x.dims, get_elements(repeats), strict=True))


@register_rule("Range", shape_inputs=[0, 1, 2])
def range_(start: ValueInfo, limit: ValueInfo, delta: ValueInfo, **_: Any) -> Shape:
    return (shape_ops.try_compute_size(lambda: shape_ops.get_range_length(start, limit, delta)),)


@register_rule("Slice", shape_inputs=[1, 2, 3, 4])
def slice_(x: ValueInfo, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Shape:
    return tuple(span.length for span in shape_ops.get_slice_spans(x.dims, starts, ends, axes, steps))


@register_rule("Split", since=2, shape_inputs=[1])
def split(x: ValueInfo, split: Any = None, *, axis: int, output_count: int, **_: Any) -> list[Shape]:
    sizes = shape_ops.get_split_sizes(x.dims[shape_ops.normalize_axis(axis, x.rank)], split, output_count)
    return [shape_ops.replace_axis(x.dims, axis, size) for size in sizes]


@register_rule("Concat", since=4)
def concat(*parts: ValueInfo, axis: int) -> Shape:
    axis = shape_ops.normalize_axis(axis, parts[0].rank)
    result: list[Dim] = []
    for index, sizes in enumerate(zip(*(part.dims for part in parts), strict=True)):
        if index != axis and not all(may_equal(sizes[0], size) for size in sizes):
            raise ValueError(f"the inputs have sizes {list(sizes)} on axis {index}; expected equal sizes")
        result.append(sum(sizes) if index == axis else min(sizes, key=lambda s: type(s) is Expr))
    return tuple(result)


@register_rule("Pad", since=2, shape_inputs=[1, 3])
def pad(x: ValueInfo, pads: Any, constant_value: Any = None, axes: Any = None, **_: Any) -> Shape:
    widths = shape_ops.get_pad_widths(x.rank, pads, axes)
    return tuple(dim + begin + end for dim, (begin, end) in zip(x.dims, widths, strict=True))


@register_rule("CenterCropPad", since=18, shape_inputs=[1])
def center_crop_pad(x: ValueInfo, shape: ValueInfo, *, axes: Sequence[int] | None = None) -> Shape:
    axes = range(x.rank) if axes is None else shape_ops.normalize_axes(axes, x.rank)
    target_sizes = dict(zip(axes, get_elements(shape), strict=True))
    return tuple(target_sizes.get(axis, size) for axis, size in enumerate(x.dims))


@register_rule("DepthToSpace")
def depth_to_space(x: ValueInfo, *, blocksize: int, **_: Any) -> Shape:
    batch, channels, height, width = x.dims
    return batch, channels // blocksize**2, height * blocksize, width * blocksize


@register_rule("SpaceToDepth")
def space_to_depth(x: ValueInfo, *, blocksize: int, **_: Any) -> Shape:
    batch, channels, height, width = x.dims
    return batch, channels * blocksize**2, height // blocksize, width // blocksize


@register_rule("OneHot", shape_inputs=[1])
def one_hot(indices: ValueInfo, depth: ValueInfo, values: ValueInfo, *, axis: int) -> Shape:
    def get_class_count() -> Dim:
        value: Any = get_scalar(depth)
        if value < 1:
            raise ValueError(f"depth is {value}; expected at least 1")
        return int(value) if isinstance(value, float) else value

    axis = shape_ops.normalize_axis(axis, indices.rank + 1)
    return *indices.dims[:axis], shape_ops.try_compute_size(get_class_count), *indices.dims[axis:]
