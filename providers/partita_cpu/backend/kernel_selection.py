"""Select the kernels that implement each op of a program."""

from collections.abc import Iterator, Sequence

from partita_compiler.ir.kernel_ops import AttentionOp, KernelOp, LoopNest, MatmulOp, TemplateOp, WhileOp
from partita_compiler.ir.templates import PairwiseCoupling, Recurrence, Scatter, TopK
from partita_compiler.ir.tensors import SizeEstimator, TreeEnsemble
from partita_cpu.backend.loop_selection import select_loop_kernels
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.attention.kernel import build_attention_kernels
from partita_cpu.kernels.base import Kernel, PrepackFunction
from partita_cpu.kernels.control.jump import create_loop_jumps
from partita_cpu.kernels.convolution.winograd_planning import build_winograd_kernels
from partita_cpu.kernels.gemm.nbits import build_nbits_kernels
from partita_cpu.kernels.gemm.planning import build_gemm_kernels
from partita_cpu.kernels.gemm.skinny import SkinnyGemm
from partita_cpu.kernels.loops.scatter import create_scatter_kernels
from partita_cpu.kernels.ml.pairwise_coupling import CouplingKernel
from partita_cpu.kernels.ml.tree_ensemble import create_tree_ensemble_kernel
from partita_cpu.kernels.rnn.quantized import QuantizedRnnKernel
from partita_cpu.kernels.rnn.recurrence import build_rnn_kernels
from partita_cpu.kernels.sorting.top_k import TopKKernel


def select_program_kernels(
    ops: Sequence[KernelOp], target: Target, prepack: PrepackFunction, estimate_size: SizeEstimator
) -> Iterator[tuple[KernelOp, list[Kernel]]]:
    """Yield each op with its kernels. A `WhileOp` comes twice, with a jump before its body and one after."""
    for op in ops:
        match op:
            case WhileOp():
                body = list(select_program_kernels(op.body, target, prepack, estimate_size))
                entry_jump, back_jump = create_loop_jumps(op, sum(len(kernels) for _, kernels in body))
                yield op, [entry_jump]
                yield from body
                yield op, [back_jump]
            case LoopNest():
                yield op, select_loop_kernels(op, estimate_size)
            case MatmulOp():
                yield op, _select_matmul_kernels(op, target, prepack, estimate_size)
            case AttentionOp():
                yield op, build_attention_kernels(op)
            case _:
                yield op, _select_template_kernels(op, target, prepack)


def _select_matmul_kernels(
    op: MatmulOp, target: Target, prepack: PrepackFunction, estimate_size: SizeEstimator
) -> list[Kernel]:
    if op.nbits_weight:
        return build_nbits_kernels(op, op.nbits_weight, target, prepack)
    if winograd_kernels := build_winograd_kernels(op, target, prepack, estimate_size):
        return winograd_kernels
    skinny_gemm = SkinnyGemm.from_matmul(op, target, prepack, estimate_size)
    return [skinny_gemm] if skinny_gemm else build_gemm_kernels(op, target, prepack)


def _select_template_kernels(op: TemplateOp, target: Target, prepack: PrepackFunction) -> list[Kernel]:
    match template := op.template:
        case PairwiseCoupling():
            return [CouplingKernel(template, op.target)]
        case TreeEnsemble():
            return [create_tree_ensemble_kernel(template, op.target, target)]
        case TopK():
            return [TopKKernel.from_template(template, op.target)]
        case Recurrence():
            preparation, rnn = build_rnn_kernels(template, op.target, target, prepack)
            is_quantized = template.phases[0].quantized_state is not None
            return [*preparation, QuantizedRnnKernel.from_kernel(rnn) if is_quantized else rnn]
        case Scatter():
            return create_scatter_kernels(template, op.target)
    raise TypeError(f"op.template has type {type(template).__name__}, which has no CPU kernel")
