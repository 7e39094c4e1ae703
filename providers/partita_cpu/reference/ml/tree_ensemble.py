"""Tree ensemble scoring. All trees are traversed together, one level at a time."""

from collections.abc import Callable

import numpy as np

from partita.ir.trees import AGGREGATES, Forest
from partita_cpu.reference.registry import prepare_once, register_kernel

# The number of (row, tree) traversals per batch, small enough to stay in cache.
_TRAVERSALS_PER_BATCH = 1 << 15


def _create_membership_test(forest: Forest) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Return a function that tests whether each value is in the member set of the corresponding branch node."""
    values, value_indices = np.unique(forest.member_values, return_inverse=True)
    pairs = np.sort(forest.member_branches.astype(np.int64) * len(values) + value_indices)

    def is_member(branches: np.ndarray, x: np.ndarray) -> np.ndarray:
        value_index = np.searchsorted(values, x)
        pair = branches * len(values) + value_index
        is_listed = pairs.take(np.searchsorted(pairs, pair), mode="clip") == pair
        return is_listed & (values.take(value_index, mode="clip") == x)

    return is_member


@register_kernel("Forest", domain="partita", dtypes=("float32", "float64"))
@prepare_once
def score_rows(*, forest: Forest) -> Callable[[np.ndarray], np.ndarray]:
    # NumPy would convert indices of any other dtype on every use.
    roots, features = forest.roots.astype(np.intp), forest.features.astype(np.intp)
    children = forest.children[:, ::-1].astype(np.intp).ravel()  # The first child is at the odd index.
    is_member = _create_membership_test(forest) if len(forest.member_values) else None
    combine, identity_value = AGGREGATES[forest.aggregate]
    target_offsets = np.arange(forest.leaf_weights.shape[1])
    batch_size = max(_TRAVERSALS_PER_BATCH // len(roots), 1)

    def find_leaves(rows: np.ndarray) -> np.ndarray:
        """Return the leaf indices, with shape [rows, trees]."""
        elements, has_nan = rows.ravel(), np.isnan(rows).any()
        final_nodes = np.tile(roots, len(rows))
        active = np.flatnonzero(final_nodes >= 0)
        nodes, starts = final_nodes[active], active // len(roots) * rows.shape[1]
        while len(active):
            x = elements.take(starts + features.take(nodes))
            goes_first = x <= forest.thresholds.take(nodes)
            if is_member:
                goes_first |= is_member(nodes, x)
            if has_nan:
                goes_first |= np.isnan(x) & forest.nan_goes_first.take(nodes)
            nodes = children.take(2 * nodes + goes_first)
            if nodes.min() < 0:
                final_nodes[active] = nodes
                unfinished = np.flatnonzero(nodes >= 0)
                active, nodes, starts = active.take(unfinished), nodes.take(unfinished), starts.take(unfinished)
        return ~final_nodes.reshape(len(rows), len(roots))

    def run_kernel(rows: np.ndarray) -> np.ndarray:
        forest.check_width(rows.shape[1])
        scores = np.full((len(rows), forest.target_count), identity_value, forest.dtype)
        for start in range(0, len(rows), batch_size):
            leaves = find_leaves(rows[start : start + batch_size])
            offsets = np.arange(start, start + len(leaves))[:, None] * forest.target_count
            indices = (offsets + forest.leaf_targets.take(leaves))[..., None] + target_offsets
            # Accumulate in tree order, so that sums round as in onnxruntime and near ties resolve the same way.
            weights = forest.leaf_weights.take(leaves, axis=0)
            combine.at(scores.reshape(-1), indices.ravel(), weights.ravel())
        if identity_value:
            scores[scores == identity_value] = 0
        return scores

    return run_kernel
