"""Which settings a tuning tries next, and which is best. No I/O.

From the best setting so far it tries every other batch size, then instance count, then window. It ends when all that
differ from the best in one of these have been tried.
"""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from .figures import Run

# Closer figures than these may differ by chance, and the earlier, simpler setting stays.
_RATE_MARGIN, _LATENCY_MARGIN = 1.05, 1.2
_SHARES_OF_CAPACITY = (0.9, 0.8, 0.65, 0.5, 0.3, 0.15)


class Setting(NamedTuple):
    # 0 for a model that takes no batches.
    max_batch_size: int
    instances: int
    # None without dynamic_batching.
    window_us: int | None


class Space(NamedTuple):
    batch_sizes: list[int]
    instance_counts: list[int]
    windows_us: list[int]


@dataclass
class Trial:
    setting: Setting
    # The Poisson rate at which it kept the target; 0 if it did at none that was tried.
    rate: float = 0.0
    # At that rate, or else at the last that was tried.
    p99_ms: float | None = None
    # In a closed loop.
    capacity: float | None = None
    note: str = ""


def usual_windows_us(p99_seconds: float) -> list[int]:
    return [0, *(int(float(f"{p99_seconds * share * 1e6:.1g}")) for share in (0.02, 0.1, 0.3))]


def best_of(trials: list[Trial]) -> Trial:
    best = trials[0]
    for trial in trials[1:]:
        best = trial if _is_better(trial, best) else best
    return best


def _is_better(new: Trial, old: Trial) -> bool:
    if new.rate > _RATE_MARGIN * old.rate or old.rate > _RATE_MARGIN * new.rate:
        return new.rate > old.rate
    if new.rate and new.setting.instances != old.setting.instances:
        return new.setting.instances < old.setting.instances
    return _LATENCY_MARGIN * (new.p99_ms or inf) < (old.p99_ms or inf)


def next_setting(space: Space, trials: list[Trial]) -> Setting | None:
    """The next setting to try, if any. The first trial is of the model as it is written."""
    best, tried = best_of(trials).setting, {trial.setting for trial in trials}
    batching = best._replace(window_us=best.window_us or 0)
    lines = [
        [batching._replace(max_batch_size=size) for size in space.batch_sizes if best.max_batch_size],
        [best._replace(instances=count) for count in space.instance_counts],
        [best._replace(window_us=window) for window in space.windows_us if best.max_batch_size > 1],
    ]
    # The line that the last trial was on is finished first.
    first = _axis_of(trials) if len(trials) > 1 else 0
    lines = lines[first:] + lines[:first]
    return next((setting for line in lines for setting in line if setting not in tried), None)


def _axis_of(trials: list[Trial]) -> int:
    """The axis in which the last trial differs from the best before it."""
    before = best_of(trials[:-1]).setting
    return [old != new for old, new in zip(before, trials[-1].setting, strict=True)].index(True)


def rates_to_try(capacity: float, rate_to_beat: float) -> list[float]:
    """The rates at which a setting could be the best, from the highest down."""
    rates = [float(f"{capacity * share:.3g}") for share in _SHARES_OF_CAPACITY]
    return [rate for rate in rates if rate > 0 and _RATE_MARGIN * rate >= rate_to_beat]


def keeps(run: Run, p99_seconds: float) -> bool:
    return run.answered > 0 and not run.failed and run.latency_ms["p99"] <= p99_seconds * 1e3
