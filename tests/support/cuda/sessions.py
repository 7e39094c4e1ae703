"""Sessions on the CUDA provider, compared with the NumPy tier."""

import partita
from tests.support.nodes import NUMPY_TIER, assert_outputs_match

CUDA = "CUDAExecutionProvider"


def create_cuda_session(model, precision="float32", **options):
    """Create a session that lists the CPU too, but raises on a GPU failure instead of falling back."""
    settings = partita.SessionOptions(allow_fallback=False, precision=precision)
    return partita.InferenceSession(model, settings, [(CUDA, options), *NUMPY_TIER])


def assert_all_on_gpu(session):
    records = [record for record in session.placement() if record.provider]
    assert [(r.node, r.refusals) for r in records if r.provider != CUDA] == []


def assert_matches_numpy(model, feed_sequence, tolerance=1e-4, **options):
    """Run each feed twice, to check both direct launches and captured graphs."""
    reference = partita.InferenceSession(model, providers=NUMPY_TIER)
    session = create_cuda_session(model, **options)
    for feeds in feed_sequence:
        expected, description = reference.run(None, feeds), str([x.shape for x in feeds.values()])
        for _ in range(2):
            assert_outputs_match(session.run(None, feeds), expected, tolerance, description)
    return session
