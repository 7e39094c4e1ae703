"""Pairwise coupling: class probabilities from the probabilities of class pairs."""

import numpy as np

from partita_cpu.reference.registry import register_kernel

# libsvm's settings. It stops well before convergence, so its results depend on them.
MIN_PROBABILITY = 1e-7
MAX_ITERATIONS = 100
TOLERANCE = 0.005


@register_kernel("CouplePairs", domain="partita", dtypes=("float32",))
def couple_pairs(pair_probabilities: np.ndarray, *, classes: int) -> np.ndarray:
    """Minimize p'Qp subject to sum(p) = 1, by the second method of Wu, Lin and Weng (2004).

    `pair_probabilities` has, for each row and each pair of classes i < j, the probability of i given i or j.
    """
    first, second = np.triu_indices(classes, 1)
    pairwise = np.zeros((len(pair_probabilities), classes, classes))
    pairwise[:, first, second] = pair_probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    pairwise[:, second, first] = 1 - pairwise[:, first, second]
    q = -pairwise * pairwise.mT
    q[:, range(classes), range(classes)] = np.square(pairwise).sum(axis=1)

    result = np.full((len(q), classes), 1 / classes)
    rows, p = np.arange(len(q)), result.copy()
    for _ in range(MAX_ITERATIONS):
        gradient = np.einsum("rij,rj->ri", q, p)
        error = np.abs(gradient - np.vecdot(p, gradient)[:, None]).max(axis=1)
        unconverged = np.flatnonzero(~(error < TOLERANCE / classes))
        rows, p, q, gradient = rows[unconverged], p[unconverged], q[unconverged], gradient[unconverged]
        if not len(rows):
            break
        for i in range(classes):
            step = ((np.vecdot(p, gradient) - gradient[:, i]) / q[:, i, i])[:, None]
            p[:, i : i + 1] += step
            p, gradient = p / (1 + step), (gradient + step * q[:, i]) / (1 + step)
        result[rows] = p
    return result.astype(pair_probabilities.dtype)
