"""TopK with a small k, which uses partial selection instead of a full sort."""

import numpy as np
import pytest

from tests.support.nodes import assert_outputs_match, make_ints, run_numpy


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.uint8])
def test_selection_matches_prefix_of_full_sort(largest, dtype):
    x = np.random.default_rng(0).integers(0, 250, (6, 100, 9)).astype(dtype)  # Some rows tie.
    if x.dtype.kind == "f":
        x[0, :3], x[1, 2:], x[2, 40:47] = np.nan, np.nan, np.nan
    full_sort = run_numpy("TopK", x, make_ints(100), axis=1, largest=largest, outputs=2)
    selected = run_numpy("TopK", x, make_ints(7), axis=1, largest=largest, outputs=2)
    assert_outputs_match(selected, [part[:, :7] for part in full_sort], 0)
