"""The arithmetic of a run: when requests are due, what is counted, and what it comes to. No I/O."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil, fsum, inf
from random import Random
from typing import Any, NamedTuple

from .link import STAGES, Served

PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "p99.9": 0.999}
_MOST_CAUSES = 20

# In milliseconds: the keys of PERCENTILES, "mean" and "max". Empty where there was nothing to measure.
Spread = dict[str, float]


class Load(NamedTuple):
    """A number of callers, or else a rate."""

    concurrency: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        return f"{self.rate:,.6g}/s" if self.rate else f"{self.concurrency} caller{'s' * (self.concurrency != 1)}"


@dataclass
class Run:
    """One load's figures, as `--json` prints them. Rates are per second."""

    concurrency: int | None = None
    rate: float | None = None
    seconds: float = 0.0
    requests: int = 0
    answered: int = 0
    throughput: float = 0.0
    goodput: float = 0.0
    # The share of the requests that were answered within the deadline.
    in_time: float = 0.0
    latency_ms: Spread = field(default_factory=dict)
    stages_ms: dict[str, Spread] = field(default_factory=dict)
    batch_size: float | None = None
    errors: list[dict[str, Any]] = field(default_factory=list)
    first_chunk_ms: Spread = field(default_factory=dict)
    chunks_per_second: float = 0.0
    tokens_per_second: float = 0.0
    # How long after their planned times requests were sent, and the share of a core that sending took.
    send_delay_ms: Spread = field(default_factory=dict)
    generator_cpu: float = 0.0
    warnings: list[str] = field(default_factory=list)

    @property
    def load(self) -> Load:
        return Load(self.concurrency, self.rate)

    @property
    def failed(self) -> int:
        return self.requests - self.answered


def arrivals(rate: float, start: float, end: float, random: Random) -> Iterator[float]:
    """Poisson times, given that their number is the expected one, so that a short run offers the rate it names.

    Such times are uniform ones in order. Each is drawn as the earliest of those that are left.
    """
    at = start
    for left in range(round(rate * (end - start)), 0, -1):
        at += (end - at) * (1 - random.random() ** (1 / left))
        yield at


def percentile(ordered: Sequence[float], share: float) -> float:
    """The least value that `share` of them do not exceed, so always one that was measured."""
    return ordered[max(1, ceil(round(share * len(ordered), 6))) - 1]


def spread_of(seconds: Sequence[float]) -> Spread:
    if not (ordered := sorted(seconds)):
        return {}
    figures = {name: percentile(ordered, share) for name, share in PERCENTILES.items()}
    figures |= {"mean": fsum(ordered) / len(ordered), "max": ordered[-1]}
    return {name: round(value * 1e3, 3) for name, value in figures.items()}


class Tally:
    """Latencies and errors are those of the requests that were due in [start, end), whenever they ended.

    Rates count the answers that arrived in it: past capacity every request may be answered in the end, but not as
    fast as they came.
    """

    def __init__(self, start: float, end: float, deadline: float | None) -> None:
        self.start, self.end, self._deadline = start, end, deadline or inf
        self.arrived = 0
        self.causes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._arrived_in_time = self._chunks = self._tokens = self._rows = 0
        self._latencies, self._delays, self._first_chunks = array("d"), array("d"), array("d")
        # For each answer that has them: STAGES, then the rest of its time.
        self._stages = array("d")

    def add_answer(self, due: float, sent: float, now: float, served: Served) -> None:
        if self.start <= now < self.end:
            self.arrived += 1
            self._arrived_in_time += now - due <= self._deadline
            self._chunks += served.chunks
            self._tokens += served.tokens
        if self.start <= due < self.end:
            self._latencies.append(now - due)
            self._delays.append(sent - due)
            if served.stages:
                self._stages.extend(served.stages)
                self._stages.append(max(0.0, now - sent - sum(served.stages)))
                self._rows += served.batch_size
            if served.chunks:
                self._first_chunks.append(served.first_chunk_at - due)

    def add_failure(self, due: float, sent: float, message: str) -> None:
        if self.start <= due < self.end:
            self._delays.append(sent - due)
            # Messages that differ only in their figures have one cause. The status before them stays as it is.
            status, _, rest = message.partition(": ")
            cause = status + re.sub(r"[0-9][0-9.,]*", "", rest)
            if cause not in self._examples and len(self._examples) >= _MOST_CAUSES:
                cause = message = "other causes"
            self._examples.setdefault(cause, message)
            self.causes[cause] += 1

    def summary(self, load: Load) -> Run:
        seconds, answered = self.end - self.start, len(self._latencies)
        requests, names = answered + self.causes.total(), (*STAGES, "transport")
        timed = len(self._stages) // len(names)
        return Run(
            *load,
            seconds=round(seconds, 6),
            requests=requests,
            answered=answered,
            throughput=round(self.arrived / seconds, 2),
            goodput=round(self._arrived_in_time / seconds, 2),
            in_time=sum(latency <= self._deadline for latency in self._latencies) / max(1, requests),
            latency_ms=spread_of(self._latencies),
            stages_ms={name: spread_of(self._stages[i :: len(names)]) for i, name in enumerate(names) if timed},
            batch_size=round(self._rows / timed, 2) if timed else None,
            errors=[{"cause": self._examples[cause], "count": count} for cause, count in self.causes.most_common()],
            first_chunk_ms=spread_of(self._first_chunks),
            chunks_per_second=round(self._chunks / seconds, 2),
            tokens_per_second=round(self._tokens / seconds, 2),
            send_delay_ms=spread_of(self._delays) if load.rate else {},
        )


def mean_stages(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> tuple[dict[str, Spread], float | None]:
    """The time in each stage and the batch size, between two readings of Triton's `model_stats`."""

    def growth(*path: str) -> int:
        def value_in(entry: Any) -> int:
            for key in path:
                entry = entry.get(key, {})
            return int(entry or 0)

        return sum(map(value_in, after)) - sum(map(value_in, before))

    stages = {
        stage: {"mean": round(growth("inference_stats", stage, "ns") / count / 1e6, 3)}
        for stage in STAGES
        if (count := growth("inference_stats", stage, "count")) > 0
    }
    executions = growth("execution_count")
    return stages, round(growth("inference_count") / executions, 2) if executions > 0 else None


def doubts_about(run: Run) -> list[str]:
    """Where the figures say more about the generator than about the server."""
    doubts: list[str] = []
    late = run.send_delay_ms.get("p99", 0.0)
    if late > max(2.0, run.latency_ms.get("p99", 0.0) / 4):
        doubts.append(
            f"the generator fell behind: 1% of the requests left {late:,.1f} ms or more after their planned time, "
            "and that counts in their latency"
        )
    if run.generator_cpu > 0.85:
        doubts.append(f"the generator used {run.generator_cpu:.0%} of a core, so it may be the limit; run several")
    if not run.requests and run.rate:
        doubts.append("no request was due in the measured time; give more --seconds")
    elif not run.requests:
        doubts.append("every caller waited throughout for one answer: the model stalled, or give more --seconds")
    return doubts
