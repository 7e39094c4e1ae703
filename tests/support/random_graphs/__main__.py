"""Run a range of seeds: python -m tests.support.random_graphs FIRST_SEED COUNT

Given only a seed, it shrinks that seed's failure and prints it.
"""

import collections
import sys

from tests.support.isolation import run_isolated
from tests.support.random_graphs.shrinking import generate_trial, shrink_trial
from tests.support.random_graphs.trials import Trial, draw_trial, run_trial


def get_trial_status(trial: Trial) -> str:
    try:
        return run_trial(trial)
    except Exception as error:
        return f"FAULT: {type(error).__name__}: {' '.join(str(error).split()):.300}"


def count_failures(seeds: range) -> int:
    counts: collections.Counter[str] = collections.Counter()
    for seed, status in zip(seeds, run_isolated(lambda n: get_trial_status(generate_trial(n)), seeds), strict=True):
        counts[status.partition(":")[0]] += 1
        if status.startswith("FAULT"):
            print(f"seed {seed}: {status}", flush=True)
    for status, count in counts.most_common():
        print(f"{count:7} {status}")
    return counts["FAULT"]


def print_shrunk_trial(seed: int) -> None:
    def get_isolated_status(trial: Trial) -> str:
        [status] = run_isolated(get_trial_status, [trial])
        return status

    if not (status := get_isolated_status(generate_trial(seed))).startswith("FAULT"):
        sys.exit(f"seed {seed} does not fail: {status}")
    get_trial_status(draw_trial(lambda _: 0))  # Loads, before forking, what every child process needs.
    trial = shrink_trial(seed, lambda trial: get_isolated_status(trial).startswith("FAULT"))
    print(trial, get_isolated_status(trial), sep="\n")


if __name__ == "__main__":
    first, *count = map(int, sys.argv[1:])
    sys.exit(count_failures(range(first, first + count[0])) > 0 if count else print_shrunk_trial(first))
