"""The input side of Winograd convolution: split the input into patches, check each one and transform it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from partita.ir import dims
from partita.ir.dims import Dim
from partita.ir.dtypes import FLOAT32
from partita.operators.geometry.windows import Window
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.scalars import Read
from partita_compiler.ir.tensors import Axes, get_extent
from partita_cpu.codegen.builder import Operand, Pointer, Value
from partita_cpu.codegen.emitter import Emitter
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.convolution.toom_cook import Transform
from partita_cpu.kernels.convolution.winograd_check import ChannelLoopBody, emit_patch_check
from partita_cpu.runtime.abi import ZEROS

CACHE_LINE_ELEMENTS = 16  # Strides between points are padded by one line, so that points use different cache sets.


@dataclass(frozen=True)
class Patches:
    """The tiling of a convolution's input into patches, and their transform."""

    axes: Axes  # The input's batch, channel and spatial axes.
    input: Read
    windows: tuple[Window, ...]
    transforms: tuple[Transform, ...]

    @property
    def point_count(self) -> int:
        return math.prod(transform.point_count for transform in self.transforms)

    @property
    def channel_count(self) -> int:
        return int(get_extent(self.axes[1]))

    @property
    def row_length(self) -> int:
        """The padded channel count of one transformed point."""
        return -(-self.channel_count // CACHE_LINE_ELEMENTS) * CACHE_LINE_ELEMENTS

    @property
    def header_length(self) -> int:
        """A row of input scales and the check's coefficients precede the transformed filters."""
        return self.row_length + CACHE_LINE_ELEMENTS

    @property
    def counts(self) -> list[Dim]:
        """The patch count along each spatial axis. A dilated patch is interleaved with its neighbours."""
        return [
            dims.ceil_divide(window.output, transform.output_count * window.dilation) * window.dilation
            for window, transform in zip(self.windows, self.transforms, strict=True)
        ]

    @property
    def count(self) -> Dim:
        return get_extent(self.axes[0]) * dims.multiply_dims(self.counts)

    @property
    def point_stride(self) -> Dim:
        """The stride between points in `WinogradInputs.output`."""
        return self.count * self.row_length + CACHE_LINE_ELEMENTS

    def get_origin(self, scope: Emitter, patch: Value) -> list[Value]:
        """Return the batch index and the spatial indices of a patch's first output."""
        origin = []
        for axis in reversed(range(len(self.windows))):
            index, dilation = patch, self.windows[axis].dilation
            if axis or self.axes[0].extent != 1:
                count = scope.emit_index(self.counts[axis])
                index, patch = patch % count, patch // count
            origin.append(index // dilation * (dilation * self.transforms[axis].output_count) + index % dilation)
        return [scope.builder.to_value(0) if self.axes[0].extent == 1 else patch, *reversed(origin)]

    def transform_inputs(
        self,
        context: KernelContext,
        filters: Buffer,
        first: Value,
        count: Value,
        output: Pointer,
        point_stride: Operand,
        flags: Pointer,
    ) -> None:
        """Check `count` patches, and transform those that pass into `output`. Their `flags` become nonzero."""
        # Use a child scope, because sizes that are computed in the loop are not defined after it.
        builder, scope, (batch, channel, *spatial_axes) = context.builder, context.scope.create_child(), self.axes
        lanes, header = builder.target.lanes, scope.pointers[filters]

        def emit_channel_loop(sources: Sequence[Pointer], emit_body: ChannelLoopBody) -> None:
            with builder.emit_for(0, self.channel_count, lanes) as start:
                limit = self.channel_count if self.channel_count % lanes else None
                mask = scope.vectorize_axis(channel, start, lanes, limit).mask
                emit_body(start, mask, [source.load(start, lanes, mask) for source in sources])

        def store_transformed_inputs(start: Value, _mask: Value | None, values: list[Value]) -> None:
            row = output + (patch * self.row_length + start)
            for point, value in enumerate(self.apply_transforms(Transform.transform_inputs, values)):
                row.store(point * point_stride, value)

        with builder.emit_for(0, count) as patch:
            image, *origin = self.get_origin(scope, first + patch)
            indices_by_axis = [
                [start - scope.emit_index(window.pad_begin) + n * window.dilation for n in range(transform.point_count)]
                for start, window, transform in zip(origin, self.windows, self.transforms, strict=True)
            ]
            sources = []
            for indices in itertools.product(*indices_by_axis):
                pixel = dict(zip(spatial_axes, indices, strict=True))
                pointer, offset, _ = scope.create_child({batch: image, channel: 0, **pixel}).emit_address(self.input)
                address = (pointer + offset).address
                for axis, index in pixel.items():
                    is_in_bounds = (index >= 0) & (index < scope.emit_extent(axis))
                    address = builder.select(is_in_bounds, address, context.block[ZEROS])
                sources.append(builder.to_pointer(address, FLOAT32))
            coefficients = header + self.row_length
            is_accepted = emit_patch_check(self.transforms, sources, emit_channel_loop, header, coefficients)
            flags[patch] = is_accepted.to(FLOAT32)
            with builder.emit_if(is_accepted):
                emit_channel_loop(sources, store_transformed_inputs)

    def apply_transforms(
        self, apply: Callable[[Transform, Sequence[Value]], list[Value]], values: list[Value]
    ) -> list[Value]:
        """Apply each axis's transform to the values of a patch, which are in row-major order."""
        for transform in self.transforms:  # Each iteration moves the first axis to the end.
            stride = len(values) // transform.point_count
            values = [value for start in range(stride) for value in apply(transform, values[start::stride])]
        return values


@dataclass(frozen=True)
class WinogradInputs(Kernel):
    """Transforms all patches in advance, so that the tasks of `Winograd` can split the filters instead."""

    patches: Patches
    filters: Buffer
    output: Buffer  # The transformed inputs by point, then a flag for each patch.

    def emit_body(self, context: KernelContext) -> None:
        scope, patches = context.scope, self.patches
        patch_count = scope.emit_index(patches.count)
        task_count = context.builder.minimum(patch_count, context.thread_count * 2)
        context.declare_tasks(task_count)
        first, end = context.split_range(patch_count, context.task, task_count)
        buffer, stride = scope.pointers[self.output], scope.emit_index(patches.point_stride)
        output, flags = buffer + first * patches.row_length, buffer + patches.point_count * stride
        patches.transform_inputs(context, self.filters, first, end - first, output, stride, flags + first)
