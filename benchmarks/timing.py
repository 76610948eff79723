"""Shared timing and table output. Import it before numpy: it limits every library to one thread."""

import itertools
import os
import resource
import time
from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple

for _name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "POLARS_MAX_THREADS", "NUMBA_NUM_THREADS"):
    os.environ[_name] = "1"
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(_name, None)

WARM_UP_CALLS = 30  # after this many evidence patterns, dispatch no longer changes


class Job(NamedTuple):
    """A timed call without a peer, as each script's `make_jobs` yields it to regression.py."""

    benchmark: str  # the geometric mean that the job counts towards
    name: str
    call: Callable
    summarize: Callable = lambda result: result  # the part of the result that is compared
    warm_up_seconds: float = 0  # limits the untimed calls that follow the first one
    tolerance: float = 1e-7  # absolute and relative


def get_cpu_time():
    """Return the CPU seconds of this process and its finished child processes."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def time_once(call):
    """Return the CPU seconds of one call, and its result."""
    start = get_cpu_time()
    result = call()
    return get_cpu_time() - start, result


def time_call(call, budget=0.3, rounds=3):
    """Return CPU seconds per call: the minimum of `rounds` rounds that share `budget` seconds."""
    best = float("inf")
    for _ in range(rounds):
        call_count, start = 0, get_cpu_time()
        while not call_count or get_cpu_time() - start < budget / rounds:
            batch_size = 1 + call_count // 8  # reading the clock takes as long as some calls
            for _ in range(batch_size):
                call()
            call_count += batch_size
        best = min(best, (get_cpu_time() - start) / call_count)
    return best


def cycle_cases(function, cases):
    """Return a callable that applies `function` to the next of `cases`, wrapping around."""
    cases = itertools.cycle(cases)
    return lambda: function(next(cases))


def format_duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if seconds >= scale or unit == "ns":
            return f"{seconds / scale:,.{0 if seconds / scale >= 100 else 1}f} {unit}"
    return None


def format_ratios(ratios, digits=1):
    return f"{geometric_mean(ratios):.{digits}f}x (worst {min(ratios):.{digits}f}x)"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print("|---|" + "--:|" * (len(titles) - 1))
