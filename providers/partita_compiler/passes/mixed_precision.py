"""Optional passes that make matmuls read 16-bit floats. Each back end selects those that it benefits from."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from partita.ir.dtypes import FLOAT32, FLOATS_16BIT
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import Apply, Rewriter, Scalar
from partita_compiler.ir.tensors import Attention, Compute, Contraction, Load, Tensor, Weight, match_upcast_weight


def fuse_weight_upcasts(outputs: Sequence[Tensor]) -> None:
    """Make contractions read a 16-bit float weight directly, instead of a float32 copy made on each run."""
    for tensor in tensors.sort_topologically(outputs):
        if isinstance(contraction := tensor.source, Contraction):
            contraction.right = match_upcast_weight(contraction.right) or contraction.right


def downcast_matmul_operands(
    outputs: Sequence[Tensor], precision: np.dtype | None, predicate: Callable[[Contraction], bool] = lambda _: True
) -> dict[tuple[Tensor, np.dtype], Tensor]:
    """Make contractions read 16-bit floats: the model's own, or copies, which are returned by tensor and dtype.

    A copy has the dtype of the contraction's weight if that is a 16-bit float, and otherwise `precision`. An operand
    then has the form cast(16-bit load), or cast(cast(load)) for a float32 weight.
    """
    copies: dict[tuple[Tensor, np.dtype], Tensor] = {}

    def downcast_load(dtype: np.dtype | None, part: Scalar) -> Scalar:
        if not isinstance(part, Load) or part.dtype != FLOAT32:
            return part
        source = part.tensor.source
        if isinstance(source, Compute):
            match source.substitute_indices(part.indices):
                case Apply("cast", (Load() as load,)) as upcast if load.dtype in FLOATS_16BIT:
                    return upcast
        if dtype is None:
            return part
        if isinstance(source, Weight):
            return scalars.make_cast(scalars.make_cast(part, dtype), FLOAT32)
        if (key := (part.tensor, dtype)) not in copies:
            copy = copies[key] = tensors.cast_tensor(part.tensor, dtype)
            copy.origin_id = part.tensor.origin_id
        return scalars.make_cast(copies[key][part.indices], FLOAT32)

    for tensor in tensors.sort_topologically(outputs):
        if isinstance(contraction := tensor.source, Contraction) and predicate(contraction):
            weight = match_upcast_weight(contraction.right) or match_upcast_weight(contraction.left)
            dtype = scalars.strip_upcast(weight).dtype if weight else precision
            rewriter = Rewriter(change=partial(downcast_load, dtype))
            contraction.left, contraction.right = rewriter(contraction.left), rewriter(contraction.right)
            if contraction.convolution:
                contraction.convolution.input = rewriter(contraction.convolution.input)
    return copies


def reuse_downcast_images(outputs: Sequence[Tensor], copies: dict[tuple[Tensor, np.dtype], Tensor]) -> None:
    """Where a convolution reads a 16-bit copy, make other consumers such as residual sums read the copy too.

    Images exceed the CPU caches, so storing only the 16-bit copy saves memory traffic as well as a pass.
    """
    consumers = tensors.build_consumer_map(tensors.sort_topologically(outputs))

    def redirect_load(image: Tensor, copy: Tensor, part: Scalar) -> Scalar:
        if isinstance(part, Load) and part.tensor is image:
            return scalars.make_cast(copy[part.indices], FLOAT32)
        return part

    for (image, _), copy in copies.items():
        readers = (user.source for user in consumers[copy])
        is_image = any(isinstance(r, Contraction) and r.convolution for r in readers)
        if is_image and image not in outputs and isinstance(image.source, Compute):
            rewriter = Rewriter(change=partial(redirect_load, image, copy))
            for user in consumers[image]:
                if user is not copy and type(user.source) is Compute:
                    user.source = Compute(user.source.axes, rewriter(user.source.body))


def allow_bfloat16_attention(outputs: Sequence[Tensor]) -> None:
    for tensor in tensors.sort_topologically(outputs):
        if isinstance(tensor.source, Attention):
            tensor.source.allows_bfloat16 = True
