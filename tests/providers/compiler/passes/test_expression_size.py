"""The size of a kernel's expressions is bounded, so compile time is linear in a chain's length."""

import numpy as np
import pytest
from onnx import TensorProto

from partita.ir import dims
from partita_compiler.ir import kernel_ops, scalars
from tests.support.cpu.compiled import assert_matches_numpy
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal

MAX_KERNEL_NODES = 1000
MAX_NODES_PER_OP = 400
END = 2**40  # The end of a slice that takes the rest of an axis.


def count_emitted_nodes(*expressions):
    """Shared subexpressions count once, except that each side of a branch is emitted separately."""
    count, pending, visited = 0, list(expressions), set()
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            count += 1
            if isinstance(node, scalars.Branch):
                count += sum(map(count_emitted_nodes, node.children))
            else:
                pending += node.children
    return count


def get_element_index(position):
    return [position // 4 % 4, position % 4]


def scatter_computed_element(g, x, position):
    update = g.Neg(g.GatherND(x, [get_element_index(position + 5)]))
    return g.ScatterND(x, [get_element_index(position)], update)


def scatter_into_flat_view(g, x, position):
    return g.Reshape(g.ScatterND(g.Reshape(x, [-1]), [[position % 4]], g.add_weight(1)), [-1, 4])


def replace_row(g, x, position):
    row = position % 2 + 1
    above, first, below = (g.Slice(x, [a], [b]) for a, b in ((0, row), (0, 1), (row + 1, 4)))
    return g.Concat(above, g.Neg(first), below, axis=0)


def pad_and_crop(g, x, mode):
    return g.Slice(g.Pad(x, [1] * 4, mode=mode), [0, 2], [4, 6])


def gather_by_value(g, x, position):
    table = np.arange(16, dtype=np.float32).reshape(4, 4) * 3 % 4
    return g.GatherElements(table, g.Mod(g.Cast(x, to=TensorProto.INT64), 4), axis=1)


def shuffle_elements(g, x, position):
    blocks = g.Reshape(g.Tile(x, [3, 1]), [(2, 3, 8), (4, 6, 2), (3, 4, 4)][position % 3])
    return g.Slice(g.Reshape(g.Transpose(blocks, perm=[2, 0, 1]), [-1, 4]), [1], [5])


def apply_pool(g, x, op_type):
    image = g.Unsqueeze(x, [0, 1])
    return g.Squeeze(g.add_node(op_type, image, kernel_shape=[3, 3], pads=[1] * 4), [0, 1])


def resize_image(g, x, position, mode):
    return g.Resize(x, None, None, [(6, 7), (4, 4)][position % 2], mode=mode)


def take_even_rows(g, x):
    return g.Slice(x, [0], [END], [0], [2])


def reshape_by_polynomial(g, x, position):
    rows = g.Shape(x, end=1)
    return g.Reshape(x, g.Concat(g.Div(g.Add(g.Mul(rows, rows), rows), 5), [4], axis=0))


CHAIN_OPS = {
    "ScatterND element": lambda g, x, i: g.ScatterND(x, [get_element_index(i)], g.add_weight(1)),
    "ScatterND computed element": scatter_computed_element,
    "ScatterND flat": scatter_into_flat_view,
    "ScatterND row": lambda g, x, i: g.ScatterND(x, [[i % 4]], g.add_weight(1, 4)),
    "ScatterElements": lambda g, x, i: g.ScatterElements(x, [[i % 4]], g.add_weight(1, 1), axis=1),
    "Where": lambda g, x, i: g.Where(g.Less(x, 0.0), g.Neg(x), g.Sub(x, 1.0)),
    "Concat and Slice": replace_row,
    "Concat of one value": lambda g, x, i: g.Slice(g.Concat(x, x, axis=0), [1], [5]),
    "Pad constant": lambda g, x, i: pad_and_crop(g, x, "constant"),
    "Pad edge": lambda g, x, i: pad_and_crop(g, x, "edge"),
    "Pad reflect": lambda g, x, i: pad_and_crop(g, x, "reflect"),
    "Pad wrap": lambda g, x, i: pad_and_crop(g, x, "wrap"),
    "Gather": lambda g, x, i: g.Gather(x, [3, 0, 1, 2], axis=i % 2),
    "Gather by value": gather_by_value,
    "Reshape and Transpose": shuffle_elements,
    "diamond": lambda g, x, i: g.Clip(g.Add(g.Mul(x, x), x), -0.5, 0.5),
    "Resize nearest": lambda g, x, i: resize_image(g, x, i, "nearest"),
    "Resize linear": lambda g, x, i: resize_image(g, x, i, "linear"),
    "Trilu": lambda g, x, i: g.Add(g.Trilu(x), g.Trilu(g.Transpose(x), -1, upper=0)),
    "Tile": lambda g, x, i: g.Slice(g.Tile(x, [2, 2]), [1, 3], [5, 7]),
    "MaxPool": lambda g, x, i: apply_pool(g, x, "MaxPool"),
    "AveragePool": lambda g, x, i: apply_pool(g, x, "AveragePool"),
    # In these, it is the symbolic number of rows whose expression grows.
    "size width": lambda g, x, i: take_even_rows(g, g.Concat(x, take_even_rows(g, x), axis=0)),
    "size denominator": lambda g, x, i: take_even_rows(g, g.Pad(x, [2, 0, 3, 0])),
    "size degree": reshape_by_polynomial,
}


@pytest.mark.parametrize("chain_op", CHAIN_OPS)
@pytest.mark.parametrize("length", [32, pytest.param(200, marks=pytest.mark.full)])
def test_emitted_code_is_linear_in_chain_length(programs, chain_op, length):
    g = GraphBuilder()
    x = g.MatMul(g.add_input("x", ["rows", 4]), g.add_weight(4, 4))  # The first operators are its epilogue.
    for position in range(length):
        x = CHAIN_OPS[chain_op](g, x, position)
    assert_matches_numpy(g.build_model(x), [{"x": make_normal(4, 4)}], threads=[1])
    node_counts = [count_emitted_nodes(*kernel_ops.iterate_expressions(step)) for step in programs[-1].ops]
    assert max(node_counts) <= MAX_KERNEL_NODES
    assert sum(node_counts) <= MAX_NODES_PER_OP * length


def test_oversized_size_expression_becomes_a_symbol():
    size = dims.make_unknown()
    for _ in range(200):
        size = dims.limit_expression_size((size + size // 3) // 2)
        assert len(str(size)) < 20_000
    assert dims.proves_nonnegative(size)
