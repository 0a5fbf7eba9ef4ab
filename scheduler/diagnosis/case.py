"""One model's history, arranged for the rules."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate

from ...runtime.telemetry import stats
from ...runtime.telemetry.history import Counts, History, ProcessHistory, SlowRequest
from ...runtime.telemetry.recorder import has_work
from ...runtime.telemetry.vitals import Vitals
from ...schemas.config.model_config import Config, is_decoupled, is_ensemble
from ...schemas.config.sequences import has_sequences
from ...schemas.wire.generation import generates_text
from .finding import several

# What lasts for fewer seconds is left to the rules for spikes.
LASTING = 3


def latency_of(counts: Counts) -> float:
    return max(counts.mean("request"), counts.mean("gateway"))


def longest_at_gateways(counts: Counts) -> float:
    """The longest time that a gateway saw. It covers delays before the queue and after it, which instances miss."""
    return counts.percentile("gateway", 1 - 0.5 / max(1, counts.count("gateway")))


def _live_answers_in(counts: Counts) -> int:
    return counts.successes - counts[stats.BACKGROUND_SUCCESSES]


def losses_in(counts: Counts) -> int:
    return counts[stats.TIMEOUTS] + counts[stats.REFUSALS] + _cancels_in(counts)


def _cancels_in(counts: Counts) -> int:
    return counts[stats.FAILURES["CANCELED"]] - counts[stats.BACKGROUND_CANCELS]


def _is_background_only(counts: Counts, gauges: dict[str, float]) -> bool:
    """Whether a second had background work, and no live request that ended or ran."""
    in_background = gauges.get("in_background", 0)
    has_some = in_background or counts.successes or counts.failures
    return bool(has_some) and not counts.live and gauges.get("running", 0) <= in_background


class Periods:
    """Stretches of time, each with its start and end. Hundreds of instances have too many to search one by one."""

    def __init__(self, periods: Iterable[tuple[float, float]]) -> None:
        ordered = sorted(periods)
        self._starts = [start for start, _ in ordered]
        self._latest_ends = list(accumulate((end for _, end in ordered), max))

    def overlap(self, start: float, end: float) -> bool:
        begun = bisect_left(self._starts, end)
        return begun > 0 and self._latest_ends[begun - 1] > start


class Processes:
    """A history's processes, as every model's case looks for them."""

    def __init__(self, history: History) -> None:
        self.by_model, self.by_role, self.by_name = (defaultdict[str, list[ProcessHistory]](list) for _ in range(3))
        for process in history.processes:
            self.by_model[process.model].append(process)
            self.by_role[process.role].append(process)
            self.by_name[process.name].append(process)


class Spell:
    """Some of a model's seconds, taken together. So a bad half minute is not averaged away by four good ones."""

    def __init__(self, case: "Case", seconds: Iterable[int]) -> None:
        self.seconds, self._case = set(seconds), case
        self.counts = counts = Counts.of(case.model.series[second] for second in self.seconds)
        self.latency, self.losses = latency_of(counts), losses_in(counts)
        self.batches, self.answers = counts[stats.EXECUTIONS], _live_answers_in(counts)

    @cached_property
    def running(self) -> float:
        return sum(cost.times * cost.seconds for cost in self.counts.batches())

    @property
    def batch_time(self) -> float:
        return self.running / max(1, self.batches)

    def __len__(self) -> int:
        return len(self.seconds)

    def gauge(self, name: str) -> float:
        """The mean of a gauge over these seconds."""
        return sum(self._case.model.gauges[second].get(name, 0) for second in self.seconds) / max(1, len(self))

    @property
    def use(self) -> float:
        """The share of its instances' time in which they ran batches."""
        return min(1.0, self.running / max(1.0, self.gauge("ready") * len(self)))

    def samples(self, processes: Iterable[ProcessHistory]) -> list[Vitals]:
        start, seconds = self._case.began_at, self.seconds
        return [one for process in processes if seconds for one in process.samples if int(one.at - start) in seconds]

    @cached_property
    def instances(self) -> list[Vitals]:
        return self.samples(self._case.instances)

    @cached_property
    def contention(self) -> float:
        """The share of its batches' time that went to waiting for a core."""
        waited, ran = (sum(getattr(one, name) for one in self.instances) for name in ("main_wait", "main_cpu"))
        return min(1.0, waited / max(self.running, waited + ran, 1e-9))

    @property
    def said_losses(self) -> str:
        """A clause about the requests that were lost, to end a sentence with."""
        counts = self.counts
        kinds = {
            "timed out": counts[stats.TIMEOUTS],
            "refused": counts[stats.REFUSALS],
            "cancelled": _cancels_in(counts),
        }
        parts = [f"{count:,} {kind}" for kind, count in kinds.items() if count]
        return f"; of {several(self.answers + self.losses, 'request')}, {', '.join(parts)}" if parts else ""


class Case:
    def __init__(self, history: History, processes: Processes, name: str, slow: float) -> None:
        """A request that takes `slow` seconds is worth explaining."""
        self.history, self.name, self.model, self.slow = history, name, history.models[name], slow
        self.spec = (history.view.specs or {})[name]
        self.config: Config = history.view.config_of(self.spec, self.spec.versions[-1])
        self.processes, self.instances = processes, processes.by_model[name]
        self.began_at = history.ended_at - history.seconds
        # Its answers take as long as their callers like, and a caller who leaves has often just read enough.
        self.streams = is_decoupled(self.config) or generates_text(self.config)
        self.is_ensemble, self.has_sequences = is_ensemble(self.config), has_sequences(self.config)
        seconds = list(enumerate(zip(self.model.series, self.model.gauges, strict=True)))
        # Each with its counts, if a live request ended in it.
        self._active = [
            (second, counts if counts and (latency_of(counts) or counts.live) else None)
            for second, (counts, gauges) in seconds
            if counts or (gauges and has_work(gauges))
        ]
        # Whatever is slow in these seconds keeps no caller waiting.
        self.background_only = {n for n, _ in self._active if _is_background_only(*seconds[n][1])}
        if self.background_only:
            self.background_only -= {n for request in self.model.slowest for n in self._seconds_of(request)}
        self._active = [one for one in self._active if one[0] not in self.background_only]
        self.busy = self.spell(lambda _: True)
        self.troubled = self.spell(self._is_troubled)

    def spell(self, applies: Callable[[Counts], object]) -> Spell:
        """The seconds for which `applies` holds. One in which no request ended goes with the next in which one did."""
        seconds, undecided = list[int](), list[int]()
        for second, counts in self._active:
            if counts:
                seconds += [*undecided, second] if applies(counts) else []
                undecided = []
            else:
                undecided.append(second)
        return Spell(self, seconds + (undecided if applies(Counts()) else []))

    def _is_troubled(self, counts: Counts) -> bool:
        if self.streams:
            return counts.mean("queue") >= self.slow or bool(counts[stats.TIMEOUTS] + counts[stats.REFUSALS])
        return latency_of(counts) >= self.slow or losses_in(counts) > _live_answers_in(counts) / 100

    def second_of(self, sample: Vitals) -> int:
        return int(sample.at - self.began_at)

    def _seconds_of(self, request: SlowRequest) -> range:
        """The seconds in which a request was under way, if it was slow."""
        first, last = (self.second_of(Vitals(at)) for at in (request.at - request.seconds, request.at))
        return range(first, last + 1) if request.seconds >= self.slow else range(0)

    @cached_property
    def gateways(self) -> list[ProcessHistory]:
        """The gateways that its requests passed. Empty where they came by NATS."""
        is_used = self.busy.counts.count("gateway") or self.busy.losses or self.streams
        return self.processes.by_role["gateway"] if is_used else []

    @cached_property
    def on_the_way(self) -> list[ProcessHistory]:
        """The processes that its requests pass through."""
        routers = self.processes.by_role["scheduler"] if self.has_sequences else []
        return [*self.instances, *self.gateways, *routers]


def title_of(process: ProcessHistory) -> str:
    return f"{process.role} {process.name} (pid {process.pid})"


def share(samples: list[Vitals], figure: Callable[[Vitals], float]) -> float:
    """A figure's total, as a share of the time that these samples span."""
    return sum(map(figure, samples)) / max(1e-9, sum(sample.span for sample in samples))
