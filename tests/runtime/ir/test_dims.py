"""Symbolic integers must agree with Python's, on seeded random expressions."""

import itertools
import operator
import random

import pytest

from partita.ir import dims
from partita.ir.dims import Symbol, Undecided

N, M = Symbol("n"), Symbol("m", low=1)
SIGNED = Symbol("s", low=None)
ROW, LANE = Symbol("row", extent=M.dim), Symbol("lane", extent=4)
SYMBOLS = [N, M, SIGNED, ROW, LANE]
POINTS = [
    dict(zip(SYMBOLS, (n, m, signed, row, lane), strict=True))
    for n, m, signed, lane in itertools.product([0, 1, 7], [1, 2, 5], [-3, 2], [0, 1, 3])
    for row in {0, m - 1}
]
DIVISORS = [2, 3, 4, 8, -2, M.dim, 4 * M.dim, N.dim + 1, M.dim + 2, -M.dim, LANE.dim + 1]
OPERATORS = [operator.add] * 3 + [operator.sub, operator.mul, operator.floordiv, operator.mod]


def generate_expression(generator, height):
    """Return a random dim, and its value at each of `POINTS` in Python integer arithmetic."""
    if height == 0:
        leaf = generator.choice([generator.randrange(-3, 9), *(symbol.dim for symbol in SYMBOLS)])
        leaf *= generator.choice([1, 1, 4])
        return leaf, evaluate_dim(leaf)
    function = generator.choice(OPERATORS)
    left, lefts = generate_expression(generator, height - 1)
    if function in (operator.floordiv, operator.mod):
        right = generator.choice(DIVISORS)
        rights = evaluate_dim(right)
    else:
        right, rights = generate_expression(generator, generator.randrange(height))
    return function(left, right), list(map(function, lefts, rights))


def evaluate_dim(dim):
    return [dims.substitute_symbols(dim, point) for point in POINTS]


@pytest.mark.parametrize("seed", range(12))
def test_values_bounds_and_comparisons_match_integers(seed):
    generator = random.Random(seed)
    for _ in range(40):
        dim, values = generate_expression(generator, generator.randrange(1, 5))
        assert evaluate_dim(dim) == values, dim
        for sign in 1, -1:
            bound = dims.get_lower_bound(sign * dim)
            assert bound is None or bound <= min(sign * value for value in values), dim
        limit = generator.randrange(-2, 6)
        for compare in operator.lt, operator.ge, operator.gt, dims.guard_equal:
            try:
                answer = compare(dim, limit)
            except Undecided:
                continue
            assert {compare(value, limit) for value in values} == {answer}, dim


def test_linear_index_simplifies_to_components():
    flat = (N.dim * M.dim + ROW.dim) * 4 + LANE.dim
    assert flat % 4 == LANE.dim
    assert flat // 4 % M.dim == ROW.dim
    assert flat // (4 * M.dim) == N.dim
    assert N.dim // 2 // 3 == N.dim // 6
    assert dims.get_coefficient(flat, N) == 4 * M.dim
    assert dims.get_coefficient(N.dim // 2, N) is None


def test_unproven_comparison_is_undecided():
    assert ROW.dim < M.dim
    assert LANE.dim // 2 <= 1
    assert not dims.guard_equal(M.dim, 0)
    assert dims.may_equal(N.dim, 3)
    with pytest.raises(Undecided):
        dims.guard_equal(N.dim, 3)
    with pytest.raises(Undecided):
        int(N.dim)


def test_shape_environment_decides_comparisons():
    class FixedSizeEnvironment:
        def specialize(self, dim):
            return dims.substitute_symbols(dim, {size: 5})

        def is_zero(self, dim):
            return self.specialize(dim) == 0

        def is_nonnegative(self, dim):
            return self.specialize(dim) >= 0

    size = Symbol("size", shape_env=FixedSizeEnvironment())
    assert (size.dim > 4, size.dim > 5, dims.guard_equal(size.dim, 5)) == (True, False, True)
    assert int(2 * size.dim) == 10
