"""The kernel for sliding windows with channels last: convolution in narrow groups, and pooling.

Several adjacent pixels are computed at once, with a row of taps unrolled, so that they share loads and have independent
accumulators.
"""

import itertools
from dataclasses import dataclass

from partita.ir import dims
from partita.ir.dims import Dim, Symbol
from partita.ir.dtypes import BOOL
from partita_compiler.ir import scalars
from partita_compiler.ir.kernel_ops import LoopNest, Store
from partita_compiler.ir.scalars import Branch, Reduce, Rewriter
from partita_compiler.ir.tensors import Axes, get_extent, get_extents
from partita_cpu.codegen.builder import Value
from partita_cpu.codegen.emitter import Emitter, choose_lane_count, count_gathers, count_strided_reads
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.loops.loop_nest import emit_parallel_loops

_MAX_UNROLLED_TAPS = 32
_MAX_TERM_NODES = 16  # These two limit the size of the unrolled code.
_MAX_NODES = 64


@dataclass(frozen=True)
class WindowKernel(Kernel):
    axes: Axes  # The last two are the pixels of a row, and the channels.
    window: Reduce
    store: Store

    @classmethod
    def match_loop_nest(cls, loop_nest: LoopNest) -> "WindowKernel | None":
        if len(loop_nest.axes) < 2 or len(loop_nest.stores) != 1:
            return None
        (pixel, channel), (store,) = loop_nest.axes[-2:], loop_nest.stores
        nodes = list(scalars.iterate_subexpressions(store.value, store.target))
        windows = [node for node in nodes if isinstance(node, Reduce)]
        if len(windows) != 1 or not windows[0].symbols >= {pixel, channel}:
            return None
        window, taps = windows[0], windows[0].axes[-1].extent
        term = set(scalars.iterate_subexpressions(window.body))
        is_small = len(term) <= _MAX_TERM_NODES and len(nodes) <= _MAX_NODES
        if not (is_small and isinstance(taps, int) and taps <= _MAX_UNROLLED_TAPS):
            return None
        for node in nodes:
            if isinstance(node, Branch) and (
                node not in term or not _is_bounds_test(node.test, (pixel, *window.axes), channel)
            ):
                return None
        expressions = [store.value, store.target]
        if count_gathers(expressions, channel) or count_strided_reads([store.target], channel):
            return None
        if choose_lane_count(channel, expressions, 4) == 1:
            return None
        return cls(loop_nest.axes, window, store)

    def emit_body(self, context: KernelContext) -> None:
        builder, scope, pixel = context.builder, context.scope, self.axes[-2]
        count = builder.target.registers // 4
        if isinstance(pixel.extent, int):
            count = -(-pixel.extent // -(-pixel.extent // count))
        width = scope.emit_extent(pixel)
        operation_count = 2 * dims.multiply_dims(get_extents(self.axes + self.window.axes))
        with (
            emit_parallel_loops(context, self.axes[:-1], count, operation_count) as (row, bounds),
            builder.emit_for(*bounds, count) as start,
        ):
            with builder.emit_if(width >= count):  # The last group overlaps the one before.
                first = builder.minimum(start, width - count)
                is_interior = self._is_interior(row, first, count)
                with builder.emit_if(is_interior):
                    self._emit_pixels(row, first, count, is_padded=False)
                if self._bounds_tests:
                    with builder.emit_if(~is_interior):
                        self._emit_pixels(row, first, count)
            if not dims.proves_nonnegative(get_extent(pixel) - count):
                with builder.emit_if(width < count), builder.emit_for(0, width) as first:
                    self._emit_pixels(row, first, 1)

    @property
    def _bounds_tests(self) -> list[Dim]:
        return [node.test for node in scalars.iterate_subexpressions(self.window) if isinstance(node, Branch)]

    def _is_interior(self, row: Emitter, first: Value, count: int) -> Value:
        """Test the two extreme corners to find whether no tap of these pixels is in the padding."""
        pixel, taps, is_interior = self.axes[-2], self.window.axes, row.builder.to_value(True, BOOL)
        nearest = row.create_child({pixel: first, **dict.fromkeys(taps, 0)})
        farthest = row.create_child({pixel: first + count - 1, **{k: row.emit_extent(k) - 1 for k in taps}})
        for corner, test in itertools.product((nearest, farthest), self._bounds_tests):
            is_interior &= corner.emit_index(test) >= 0
        return is_interior

    def _emit_pixels(self, row: Emitter, first: Value, count: int, is_padded: bool = True) -> None:
        builder, window, (pixel, channel) = row.builder, self.window, self.axes[-2:]
        *outer_taps, tap = window.axes
        term = window.body
        if not is_padded:
            term = Rewriter(change=lambda p: p.if_true if isinstance(p, Branch) else p)(term)
        terms = [
            [Rewriter({pixel: pixel.dim + shift, tap: k})(term) for shift in range(count)]
            for k in range(int(get_extent(tap)))
        ]

        def emit_channels(scope: Emitter) -> None:
            identity_value = scope.emit_value(scalars.get_identity_value(window.function, window.dtype))
            accumulators = [builder.new_variable(identity_value, lanes=scope.lanes) for _ in range(count)]
            with scope.create_child().emit_loops(outer_taps, []) as inner:
                for tap_terms in terms:
                    for accumulator, term in zip(accumulators, tap_terms, strict=True):
                        accumulator.value = inner.accumulate_term(window.function, accumulator.value, term)
            for shift, accumulator in enumerate(accumulators):
                scope.create_child({pixel: first + shift, window: accumulator.value}).emit_store(self.store)
                if len(self.axes) > 2:
                    self._prefetch_next_row(scope.create_child({pixel: first + shift}))

        scope = row.create_child({pixel: first})
        lanes = min(choose_lane_count(channel, [], builder.target.lanes), builder.target.lanes)
        scope.emit_vector_loop(channel, [], lanes, emit_channels)

    def _prefetch_next_row(self, scope: Emitter) -> None:
        """Prefetch the data that the pixel below is the first to access."""
        row, pixel = self.axes[-3:-1]
        last_tap = {axis: scope.emit_extent(axis) - 1 for axis in self.window.axes}
        below = scope.create_child({row: scope.emit_index(row.dim + 1), **last_tap})
        below.prefetch_operands(self.store, [pixel], 1)


def _is_bounds_test(test: Dim, window_axes: Axes, channel: Symbol) -> bool:
    """Return whether `test` is independent of `channel`, and monotonic in one direction along `window_axes`."""
    slopes = [dims.get_coefficient(test, axis) for axis in window_axes]
    constant_slopes = [slope for slope in slopes if isinstance(slope, int)]
    is_monotonic = len(constant_slopes) == len(slopes) and min(constant_slopes) * max(constant_slopes) >= 0
    return is_monotonic and channel not in dims.get_symbols(test)
