"""The order of tensors in a graph."""

from partita.ir.dtypes import FLOAT32
from partita_compiler.ir.tensors import Input, Tensor, compute_tensor, sort_topologically


def negate_tensor(x):
    return compute_tensor(x.shape, lambda i: -x[i])


def test_independent_tensors_keep_creation_order():
    x = Tensor(FLOAT32, (4,), Input(0))
    first, _unused, second = (negate_tensor(x) for _ in range(3))
    assert sort_topologically([second, first]) == [x, first, second]


def test_operand_created_later_precedes_its_consumer():
    x = Tensor(FLOAT32, (4,), Input(0))
    consumer, operand = negate_tensor(x), negate_tensor(negate_tensor(x))
    consumer.source = negate_tensor(operand).source
    order = sort_topologically([consumer])
    assert len(order) == 4 and order[0] is x and order[2:] == [operand, consumer]


def test_tensor_with_a_shared_origin_id_follows_its_source():
    x = Tensor(FLOAT32, (4,), Input(0))
    source, other = negate_tensor(x), negate_tensor(x)
    derived = negate_tensor(source)
    derived.origin_id = source.origin_id
    assert sort_topologically([other, derived]) == [x, source, derived, other]
