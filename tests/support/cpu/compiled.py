"""Run a model on the compiled tier, check its placement, and compare with the NumPy tier."""

import contextlib
from collections.abc import Iterable

import onnx
import pytest

import partita
from partita_cpu.backend import profiling
from partita_cpu.codegen.target import get_host_target
from tests.support.cpu.guard_pages import copy_with_guards, use_guard_pages
from tests.support.nodes import NUMPY_TIER, Feeds, assert_outputs_match

ALL_LANES = (16, 8, 4)


def create_compiled_session(
    model: onnx.ModelProto | bytes | str, threads: int = 1, lanes: int = 0
) -> partita.InferenceSession:
    if lanes > get_host_target().lanes:
        pytest.skip(f"this processor has no vectors of {lanes} lanes")
    options = partita.SessionOptions(allow_fallback=False, intra_op_num_threads=threads)
    return partita.InferenceSession(model, options, [("CPUExecutionProvider", {"lanes": lanes})])


def assert_all_compiled(session: partita.InferenceSession) -> None:
    """Check placement. Call it after a run, because the tier may decline a node when it sees the inputs."""
    assigned = [record for record in session.placement() if record.provider]
    assert [(r.node, r.refusals) for r in assigned if r.tier != "compiled"] == []


def assert_matches_numpy(
    model: onnx.ModelProto | bytes,
    series: Iterable[Feeds],
    lanes: int = 0,
    threads: Iterable[int] = (1, 2, 5),
    tolerance: float = 1e-4,
) -> None:
    """Run all of `series` on one session per thread count. If there are several, the last uses guard pages."""
    reference = partita.InferenceSession(model, providers=NUMPY_TIER)
    sessions = {thread_count: create_compiled_session(model, thread_count, lanes) for thread_count in threads}
    for feeds in series:
        expected, shapes = reference.run(None, feeds), [x.shape for x in feeds.values()]
        feeds = {name: copy_with_guards(array) for name, array in feeds.items()}
        for position, (thread_count, session) in enumerate(sessions.items(), 1):
            with use_guard_pages() if 1 < position == len(sessions) else contextlib.nullcontext():
                actual = session.run(None, feeds)
            assert_outputs_match(actual, expected, tolerance, f"{shapes}, {thread_count} threads")
    for session in sessions.values():
        assert_all_compiled(session)


def verify_and_list_kernels(
    model: onnx.ModelProto, series: Iterable[Feeds], lanes: int = 0, tolerance: float = 1e-4
) -> set[str]:
    """Call `assert_matches_numpy`, and return the class names of the kernels that ran."""
    create_compiled_session(model)  # The tier's self-check runs a kernel of its own.
    with profiling.record_kernels() as timings:
        assert_matches_numpy(model, series, lanes, tolerance=tolerance)
    return {timing.kernel for timing in timings}
