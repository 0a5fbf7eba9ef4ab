"""A process measures itself: a look every 50 ms and a sample every second while it has work, and neither while idle.

Among many instances, one with little work looks only every few seconds, or its looks would outweigh its requests.
"""

import asyncio
import gc
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from . import kernel

LOOK_SECONDS = 0.05
_SAMPLE_SECONDS = 1.0
_QUIET_SAMPLES = 2
_MANY_NEIGHBOURS, _SELDOM_SECONDS = 16, 4.0
# Little work is less than this in a second.
_FEW_STIRS, _LITTLE_CPU = 15, 0.05


class Vitals(NamedTuple):
    """A process's sample of the `span` seconds up to `at`.

    Its main thread runs a role's loop, or an instance's model.
    """

    at: float = 0.0
    span: float = 0.0
    cpu: float = 0.0
    main_cpu: float = 0.0
    # Ready to run, and without a core.
    main_wait: float = 0.0
    throttled: float = 0.0
    rss: int = 0
    # The cores that it may use, and the shares of their time that anyone used and that the hypervisor took.
    cores: int = 0
    host_busy: float = 0.0
    host_stolen: float = 0.0
    gc: float = 0.0
    # How late the event loop was, over all looks.
    lag: float = 0.0
    # Its longest delay: when that ended, and what went on meanwhile.
    stall: float = 0.0
    stall_at: float = 0.0
    stall_gc: float = 0.0
    stall_wait: float = 0.0
    stall_main_cpu: float = 0.0
    # Round trips: the shortest and the longest. 0 where there was none.
    nats_least: float = 0.0
    nats_most: float = 0.0
    redis_least: float = 0.0
    redis_most: float = 0.0


class Reading(NamedTuple):
    """Totals since the process began."""

    at: float
    gc: float
    main_cpu: float
    main_wait: float
    # Of the event loop's thread, where that is another.
    loop_wait: float


class RoundTrips:
    def __init__(self) -> None:
        self._least = self._most = 0.0

    def note(self, seconds: float) -> None:
        self._least, self._most = min(seconds, self._least or seconds), max(seconds, self._most)

    def take(self) -> tuple[float, float]:
        taken, self._least, self._most = (self._least, self._most), 0.0, 0.0
        return taken


class _Collections:
    def __init__(self) -> None:
        self._ended = self._began_at = 0.0
        gc.callbacks.insert(0, self._hear)

    def _hear(self, phase: str, _: Any) -> None:
        now = time.monotonic()
        self._ended, self._began_at = (self._ended, now) if phase == "start" else (self.seconds(now), 0.0)

    def seconds(self, now: float) -> float:
        """The time spent collecting garbage, with a collection that its thread has not yet reported as done."""
        return self._ended + (now - began_at if (began_at := self._began_at) else 0.0)


redis_trips = RoundTrips()


class Monitor:
    """Samples this process's vitals. Make it on the event loop's thread."""

    def __init__(self, report: Callable[[Vitals], None], is_busy: Callable[[], object] = bool) -> None:
        self.nats_trips = RoundTrips()
        self.on_look: Callable[[], None] = lambda: None
        self.count_neighbours: Callable[[], float] = float
        self._timer: asyncio.TimerHandle | None = None
        self._pause, self._stirs = LOOK_SECONDS, 0
        self._report, self._is_busy, self._loop = report, is_busy, asyncio.get_running_loop()
        self._collections, self._main = _Collections(), kernel.ThreadClock(os.getpid())
        self._own = None if threading.get_native_id() == os.getpid() else kernel.ThreadClock(threading.get_native_id())
        self._samples_left, self._lagged, self._last = 0, 0.0, Vitals()
        self._begin(self.read())
        # At most one look old, while there is work.
        self.latest = self._began

    def stir(self) -> None:
        """Notes that there is work, which keeps the sampling going."""
        self._stirs += 1
        if not self._samples_left:
            self.latest = self.read()
            self._begin(self.latest)
            self._look_in(LOOK_SECONDS)
        elif self._pause > LOOK_SECONDS and self._stirs > _FEW_STIRS * _SELDOM_SECONDS:
            self.latest = self.read()
            self._look_in(LOOK_SECONDS)
        self._samples_left = _QUIET_SAMPLES

    def flush(self) -> None:
        """Reports the sample that is under way."""
        self._report(self._sample(self.read()))

    def _look_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._pause, self._timer = seconds, self._loop.call_later(seconds, self._look)

    def read(self) -> Reading:
        now = time.monotonic()
        return Reading(now, self._collections.seconds(now), *self._main.read(), self._own.read()[1] if self._own else 0)

    def totals(self) -> dict[str, float]:
        """The process's totals, for the metrics. Lag and round trips are measured only while there is work."""
        now, last = self.read(), self._last
        trips = {"nats": last.nats_most, "redis": last.redis_most} if self._samples_left else {}
        return {
            "cpu": time.process_time(),
            "cpu_wait": now.main_wait,
            "throttled": self._throttled,
            "gc": now.gc,
            "lag": self._lagged,
            "rss": kernel.resident_bytes(),
            **{broker: seconds for broker, seconds in trips.items() if seconds},
        }

    def _begin(self, reading: Reading) -> None:
        self._began, self._cpu = reading, time.process_time()
        self._cores, self._throttled = kernel.core_times(), kernel.throttled_seconds()
        self._lag, self._stall = 0.0, (0.0, reading.at, 0.0, 0.0, 0.0)

    def _look(self) -> None:
        before, now = self.latest, self.read()
        self.latest, lag = now, max(0.0, now.at - before.at - self._pause)
        self._lag += lag
        if lag > self._stall[0]:
            waited = max(now.main_wait - before.main_wait, now.loop_wait - before.loop_wait)
            self._stall = (lag, now.at, now.gc - before.gc, waited, now.main_cpu - before.main_cpu)
        self.on_look()
        pause = LOOK_SECONDS
        if now.at - self._began.at >= _SAMPLE_SECONDS:
            self._samples_left = _QUIET_SAMPLES if self._is_busy() else self._samples_left - 1
            self._last = self._sample(now)
            self._lagged += self._last.lag
            self._report(self._last)
            has_little_work = (
                self._stirs < _FEW_STIRS * self._last.span and self._last.cpu < _LITTLE_CPU * self._last.span
            )
            if has_little_work and self.count_neighbours() > _MANY_NEIGHBOURS and not self._is_busy():
                pause = _SELDOM_SECONDS
            self._stirs = 0
        if self._samples_left:
            self._look_in(pause)

    def _sample(self, now: Reading) -> Vitals:
        began, cpu, cores, throttled = self._began, self._cpu, self._cores, self._throttled
        lag, stall = self._lag, self._stall
        self._begin(now)
        ticks = self._cores.total - cores.total
        return Vitals(
            now.at,
            now.at - began.at,
            self._cpu - cpu,
            now.main_cpu - began.main_cpu,
            now.main_wait - began.main_wait,
            max(0.0, self._throttled - throttled),
            kernel.resident_bytes(),
            self._cores.cores,
            1 - (self._cores.idle - cores.idle) / ticks if ticks > 0 else 0.0,
            (self._cores.stolen - cores.stolen) / ticks if ticks > 0 else 0.0,
            now.gc - began.gc,
            lag,
            *stall,
            *self.nats_trips.take(),
            *redis_trips.take(),
        )
