"""A specialization is plain data that is evaluated without the compiler."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from partita.provider import Declined
from partita_compiler.backend.specialization import CallSizes, Specialization
from tests.support.cpu.compiled import create_compiled_session
from tests.support.models import parse_model
from tests.support.nodes import make_normal

FLOAT32 = np.dtype(np.float32)
SPECIALIZATION = Specialization(
    input_key=((FLOAT32, 2, False),),
    input_size_count=2,
    guards=("s0 >= 1", "((s0) // (s1)) != 0"),
    symbols=("s1",),
    slots=(("4 * s0", "100"), ("4 * s0 * s1",)),
    alignment=64,
    outputs=((("s0 + -1", "3"), FLOAT32), ((), FLOAT32)),
)

EVALUATE_PICKLE = """
import pickle, sys
specialization = pickle.load(sys.stdin.buffer)
results = specialization.compute_sizes([100, 4]), specialization.compute_sizes([100, 5])
pickle.dump((results, [name for name in sys.modules if name.startswith("partita_c")]), sys.stdout.buffer)
"""


@pytest.mark.parametrize(("rows", "offset", "arena_bytes"), [(5, 128, 192), (40, 192, 512)])
def test_slot_is_aligned_and_fits_its_largest_buffer(rows, offset, arena_bytes):
    outputs = [((rows - 1, 3), FLOAT32), ((), FLOAT32)]
    assert SPECIALIZATION.compute_sizes([rows, 2]) == CallSizes([2], [0, offset], arena_bytes, outputs)


@pytest.mark.parametrize("input_sizes", [(0, 1), (2, 3), (2, 0)], ids=["lower bound", "quotient", "zero divisor"])
def test_failed_guard_returns_none(input_sizes):
    assert SPECIALIZATION.compute_sizes(input_sizes) is None


def test_oversized_calls_raise():
    with pytest.raises(MemoryError, match="address space"):
        SPECIALIZATION.compute_sizes([2**40, 2**30])
    limited = replace(SPECIALIZATION, element_counts=("s0 * s1",), max_elements=10)
    assert limited.compute_sizes([5, 2])
    with pytest.raises(Declined, match="more than 10 elements: 12"):
        limited.compute_sizes([6, 2])


@pytest.mark.parametrize("field", ["guards", "symbols", "element_counts"])
def test_non_arithmetic_expression_is_rejected(field):
    with pytest.raises(ValueError, match="expected integer arithmetic"):
        replace(SPECIALIZATION, **{field: ("s0.real",)}).compute_sizes([5, 2])


def test_unpickled_specialization_is_evaluated_without_the_compiler(specializations):
    text = "(float[n, k] x) => (float[n, 4] y) { a = MatMul(x, w)  y = Softmax(a) }"
    create_compiled_session(parse_model(text, w=make_normal(4, 4))).run(None, {"x": make_normal(3, 4)})
    [specialization] = specializations
    serialized = pickle.dumps(specialization)
    assert pickle.loads(serialized) == specialization
    results, modules = pickle.loads(subprocess.check_output([sys.executable, "-c", EVALUATE_PICKLE], input=serialized))
    assert results == (CallSizes([100], [0], 1792, [((100, 4), FLOAT32)]), None)
    assert set(modules) == {"partita_compiler", "partita_compiler.backend", "partita_compiler.backend.specialization"}
