"""Load and run malformed models in a child process, with a memory limit and a timeout.

To run any number of mutants: python -m tests.support.isolation FIRST_SEED COUNT
"""

import collections
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import partita
from tests.support import model_mutation
from tests.support.model_mutation import Mutant

MEMORY_LIMIT_BYTES = 3 << 29  # Address space in addition to the child's initial size.
TIMEOUT_SECONDS = float(os.environ.get("PARTITA_TEST_TIMEOUT", 30))  # Per model.
_LOOP_TIMEOUT_SECONDS = 1  # An infinite Loop is valid; it must only stop when it is terminated.


def run_mutants(create_mutant: Callable[[Any], Mutant], keys: Sequence[Any]) -> Iterator[str]:
    """Yield, for each key, "result", or "refused: " or "FAULT: " followed by the error."""
    return run_isolated(lambda key: _run_mutant(create_mutant(key)), keys)


def run_isolated(function: Callable[[Any], str], keys: Sequence[Any]) -> Iterator[str]:
    """Yield `function(key)` from a child process. If it dies, yield "FAULT: " and its exit code, and restart it."""
    context, completed_count = multiprocessing.get_context("fork"), 0
    while completed_count < len(keys):
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_run_child, args=(function, keys[completed_count:], writer), daemon=True)
        with writer, warnings.catch_warnings(action="ignore"):  # Ignore the warning about forking with threads.
            child.start()
        with reader:
            try:
                while completed_count < len(keys):
                    yield reader.recv()
                    completed_count += 1
            except EOFError:
                child.join()
                completed_count += 1
                yield f"FAULT: a hang or a signal, with exit code {child.exitcode}"
            finally:
                child.kill()
                child.join()


def _run_child(function: Callable[[Any], str], keys: Sequence[Any], writer: Connection) -> None:
    import resource

    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + MEMORY_LIMIT_BYTES,) * 2)
    faulthandler.enable(sys.__stderr__)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", partita.FallbackWarning)
    for key in keys:
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
        writer.send(function(key))


def _run_mutant(mutant: Mutant) -> str:
    options = partita.RunOptions()
    timer = threading.Timer(_LOOP_TIMEOUT_SECONDS, setattr, (options, "terminate", True))
    try:
        session_options = partita.SessionOptions(intra_op_num_threads=1)
        session = partita.InferenceSession(mutant.data, session_options, ["CPUExecutionProvider"])
        timer.start()
        session.run(None, mutant.feeds, options)
    except partita.PartitaError as error:
        return f"refused: {error}"
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        locations = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
        return f"FAULT: {error!r:.200} at {' '.join(locations)}"
    finally:
        timer.cancel()
    return "result"


def find_mutant_faults(seeds: range, outcome_counts: collections.Counter[str]) -> Iterator[str]:
    model_mutation.load_original_cases()  # Load before forking, so that every child inherits the cases.
    for seed, outcome in zip(seeds, run_mutants(model_mutation.create_mutant, seeds), strict=True):
        outcome_counts[outcome.partition(":")[0]] += 1
        if outcome.startswith("FAULT"):
            yield f"seed {seed} ({model_mutation.create_mutant(seed).description}): {outcome}"


def main(first_seed: int, count: int) -> bool:
    outcome_counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["PARTITA_CACHE_DIR"] = cache_directory
        for fault in find_mutant_faults(range(first_seed, first_seed + count), outcome_counts):
            print(fault, flush=True)
    print(dict(outcome_counts))
    return "FAULT" in outcome_counts


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
