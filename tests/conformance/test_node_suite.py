"""ONNX's node cases, through the `onnx.backend` adapter."""

import random
from types import SimpleNamespace

import pytest

from partita import backend
from partita.testing.node_cases import check_case, get_known_failure, load_cases
from tests.support.nodes import NUMPY_TIER

NAMES = sorted(load_cases())
QUICK_SAMPLE = set(random.Random(0).sample(NAMES, 120))  # Compiling them all takes minutes.


def list_cases(is_quick):
    for name in NAMES:
        marks = [] if is_quick(name) else [pytest.mark.full]
        if reason := get_known_failure(name):
            marks.append(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
        yield pytest.param(name, marks=marks)


def make_session_factory(**options):
    def open_session(model):
        backend_model = backend.prepare(model, **options)
        return SimpleNamespace(run=lambda _, feeds: backend_model.run(feeds))

    return open_session


@pytest.mark.parametrize("name", list(list_cases(lambda name: True)))
def test_numpy_tier(name):
    check_case(load_cases()[name], make_session_factory(providers=NUMPY_TIER))


@pytest.mark.filterwarnings("error::partita.FallbackWarning")
@pytest.mark.parametrize("name", list(list_cases(QUICK_SAMPLE.__contains__)))
def test_default_options(name):
    check_case(load_cases()[name], make_session_factory())
