"""Time a call."""

import statistics
import time
from collections.abc import Callable

_TARGET_BATCH_COUNT = 9
_MIN_BATCH_COUNT = 3


def measure_latency(call: Callable[[], object], budget: float, clock: Callable[[], float] = time.perf_counter) -> float:
    """Return the median seconds per call, over batches that take about `budget` seconds in total.

    Batching amortizes the clock's overhead, and the median discards batches that were interrupted.
    """

    def time_batch(count: int) -> float:
        start = clock()
        for _ in range(count):
            call()
        return (clock() - start) / count

    # Finding the batch size also warms the caches and wakes the threads.
    count = 1
    while time_batch(count) * count < budget / (2 * _TARGET_BATCH_COUNT):
        count *= 2
    times: list[float] = []
    while len(times) < _MIN_BATCH_COUNT or sum(times) * count < budget:
        times.append(time_batch(count))
    return statistics.median(times)
