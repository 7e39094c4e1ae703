"""A hypothesis strategy for trials, and the shrinking of a seed's failure."""

import random

import hypothesis
from hypothesis import strategies
from hypothesis.database import InMemoryExampleDatabase, choices_to_bytes

from tests.support.random_graphs.trials import Trial, draw_trial

SETTINGS = hypothesis.settings(deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck))


@strategies.composite
def draw_trials(draw) -> Trial:
    return draw_trial(lambda count: draw(strategies.integers(0, count - 1)))


def generate_trial(seed: int, choices: list[int] | None = None) -> Trial:
    """Generate the trial of `seed`, appending each random choice to `choices`."""
    source, recorded = random.Random(seed), [] if choices is None else choices

    def draw_integer(count: int) -> int:
        recorded.append(source.randrange(count))
        return recorded[-1]

    return draw_trial(draw_integer)


def shrink_trial(seed: int, predicate) -> Trial:
    """Return the simplest trial that hypothesis can reach from that of `seed` while `predicate` holds."""
    choices: list[int] = []
    generate_trial(seed, choices)
    database, key = InMemoryExampleDatabase(), b"seed"
    # Append an extra choice, because hypothesis assumes that an example which replays exactly is already shrunk.
    database.save(key, choices_to_bytes([*choices, 0]))
    phases = hypothesis.Phase.reuse, hypothesis.Phase.shrink
    settings = hypothesis.settings(SETTINGS, database=database, phases=phases)
    return hypothesis.find(draw_trials(), predicate, settings=settings, database_key=key)
