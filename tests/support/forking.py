"""Run a check in a forked child."""

import multiprocessing
import os
from collections.abc import Callable

import pytest

CHILD_TIMEOUT_SECONDS = 60

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


def assert_succeeds_in_fork(function: Callable[[], object]) -> None:
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(CHILD_TIMEOUT_SECONDS)
    child.kill()
    assert child.exitcode == 0
