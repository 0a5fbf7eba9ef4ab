"""Which load a sweep tries next, and where more load stops paying. No I/O.

Runs are in order of load, and all of one kind.
"""

from .figures import Load, Run

# Of the best throughput.
_NEARLY_ALL = 0.9
_RATE_STEP = 1.5
_LATENCY_GROWTH = 3.0
_MOST_RUNS = 24


def find_knee(runs: list[Run]) -> Run | None:
    """Finds the knee.

    It is the fewest callers that get 90% of the best goodput, or the last rate before one that is too much.

    None where the sweep did not go from one side of it to the other.
    """
    if runs[0].rate:
        first_too_much = next((index for index in range(len(runs)) if _is_too_much(runs[: index + 1])), 0)
        return runs[first_too_much - 1] if first_too_much else None
    best = max(run.goodput for run in runs)
    knee = next(run for run in runs if run.goodput >= _NEARLY_ALL * best)
    return knee if best and knee is not runs[-1] else None


def next_load(runs: list[Run], most_callers: int) -> Load | None:
    """The next load to try. None once two runs lie past the knee, or one for rates, since overload drains slowly."""
    last, knee = runs[-1], find_knee(runs)
    if len(runs) >= _MOST_RUNS or not last.answered:
        return None
    if last.rate:
        return None if _is_too_much(runs) else Load(rate=float(f"{last.rate * _RATE_STEP:.3g}"))
    callers = 2 * (last.concurrency or 1)
    return None if callers > most_callers or (knee and knee is not runs[-2]) else Load(callers)


def _is_too_much(runs: list[Run]) -> bool:
    """Whether the last run's answers were late or refused, fell behind its requests, or took far longer."""
    last = runs[-1]
    if not last.requests:
        return False
    if last.in_time < 0.99:
        return True
    # Those still under way at the end have not fallen behind.
    is_behind = last.throughput * last.seconds < _NEARLY_ALL * last.requests - 5
    medians = [run.latency_ms["p50"] for run in runs if run.latency_ms]
    return is_behind or medians[-1] > _LATENCY_GROWTH * min(medians)
