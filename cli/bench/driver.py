"""Sends a workload for some seconds, in a closed loop or at a Poisson rate."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from random import Random
from typing import Any

from ...runtime.process import StartError, spawn
from .figures import Load, Run, Tally, arrivals, doubts_about, mean_stages
from .link import Failure, Link
from .workload import Workload

# Without --timeout. The server is not told, since a deadline changes how it admits requests.
PATIENCE_SECONDS = 60.0
_WARM_UP_SHARE = 0.2
_LONGEST_WARM_UP_SECONDS = 2.0
# The event loop's timers are no finer. A request that is due sooner leaves at once, and is timed from then.
_TIMER_SECONDS = 0.001
_SENDS_PER_YIELD = 64
_PROGRESS_SECONDS = 0.5
# A caller whose requests fail at once must not spin.
_PAUSE_AFTER_FAILURE_SECONDS = 0.001

_now = time.perf_counter


@dataclass(frozen=True)
class Plan:
    seconds: float
    deadline: float | None = None
    timeout: float | None = None
    max_in_flight: int = 1024
    seed: int = 0


class Driver:
    def __init__(self, link: Link, workload: Workload, plan: Plan, show: Callable[[str], None]) -> None:
        self._link, self._workload, self._plan, self._show = link, workload, plan, show
        self._patience = plan.timeout or PATIENCE_SECONDS
        self._sent = self._in_flight = 0
        self._asks_statistics = False
        self._tally = Tally(0.0, 0.0, None)

    async def try_once(self) -> None:
        """Sends one request, which wakes the model and finds a mistake before it is made thousands of times."""
        workload = self._workload
        request = next(workload.next_sequence(lambda: True)) if workload.has_sequences else workload.next_request()
        self._show("sending a first request")
        try:
            async with asyncio.timeout(max(self._patience, PATIENCE_SECONDS)):
                served = await workload.send(request)
        except TimeoutError:
            raise StartError("the first request got no answer; does a worker run the model?") from None
        except Failure as failure:
            raise StartError(f"the first request failed: {failure}") from None
        # A stream's time is not in stages.
        self._asks_statistics = not served.stages and not workload.is_streamed

    async def run(self, load: Load) -> Run:
        plan = self._plan
        statistics = await self._statistics()
        began, cpu_before = _now(), time.process_time()
        start = began + min(_LONGEST_WARM_UP_SECONDS, _WARM_UP_SHARE * plan.seconds)
        self._tally = Tally(start, start + plan.seconds, plan.deadline)
        progress = spawn(self._show_progress(load), is_vital=False)
        try:
            async with asyncio.TaskGroup() as callers:
                for _ in range(load.concurrency or 0):
                    callers.create_task(self._call_in_a_loop())
                if load.rate:
                    await self._call_at(load.rate, began, callers)
                await asyncio.sleep(max(0.0, self._tally.end - _now()))
                cpu = (time.process_time() - cpu_before) / (_now() - began)
        finally:
            progress.cancel()
        run = self._tally.summary(load)
        if statistics and not run.stages_ms:
            run.stages_ms, run.batch_size = mean_stages(statistics, await self._statistics())
        run.generator_cpu = round(cpu, 3)
        run.warnings = doubts_about(run)
        if self._workload.repeats_matter and self._sent > self._workload.distinct:
            run.warnings.append(
                f"the {self._workload.distinct} inputs were repeated, so the model's cache may have helped"
            )
        return run

    async def _call_in_a_loop(self) -> None:
        while (now := _now()) < self._tally.end:
            self._in_flight += 1
            if not await self._session(now):
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)

    async def _call_at(self, rate: float, began: float, callers: asyncio.TaskGroup) -> None:
        """Sends at a fixed rate without waiting for answers.

        A request that leaves late is timed from when it was due.
        """
        tally, most = self._tally, self._plan.max_in_flight
        sessions, random = rate / self._workload.steps_per_session, Random(self._plan.seed)
        times = chain(
            arrivals(sessions, began, tally.start, random), arrivals(sessions, tally.start, tally.end, random)
        )
        for number, due in enumerate(times):
            while (wait := due - _now()) > _TIMER_SECONDS:
                await asyncio.sleep(max(_TIMER_SECONDS, wait - _TIMER_SECONDS))
            if self._in_flight < most:
                self._in_flight += 1
                callers.create_task(self._session(due))
            else:
                tally.add_failure(due, max(due, _now()), f"not sent: {most} were under way (--max-in-flight)")
            if not number % _SENDS_PER_YIELD:
                await asyncio.sleep(0)

    async def _session(self, due: float) -> bool:
        try:
            if not self._workload.has_sequences:
                return await self._send(self._workload.next_request(), due)
            for step in self._workload.next_sequence(lambda: _now() >= self._tally.end):
                if not await self._send(step, due):
                    return False
                due = _now()
            return True
        finally:
            self._in_flight -= 1

    async def _send(self, request: Any, due: float) -> bool:
        self._sent += 1
        due = min(due, sent := _now())
        try:
            async with asyncio.timeout(self._patience):
                served = await self._workload.send(request)
        except TimeoutError:
            self._tally.add_failure(due, sent, f"timeout: no answer in {self._patience:g} s")
        except Failure as failure:
            self._tally.add_failure(due, sent, str(failure))
        else:
            self._tally.add_answer(due, sent, _now(), served)
            return True
        return False

    async def _statistics(self) -> list[dict[str, Any]]:
        """Reads the server's statistics, for one whose answers do not say where their time went."""
        try:
            async with asyncio.timeout(5):
                return await self._link.statistics() if self._asks_statistics else []
        except (Failure, TimeoutError):
            return []

    async def _show_progress(self, load: Load) -> None:
        tally = self._tally
        while True:
            if (now := _now()) <= tally.start:
                self._show(f"{load}: warming up")
            elif now >= tally.end:
                self._show(f"{load}: waiting for the last {self._in_flight:,}")
            else:
                elapsed = now - tally.start
                counts = f"{tally.arrived / elapsed:,.0f} answers/s, {tally.causes.total():,} errors"
                self._show(
                    f"{load}: {elapsed:.0f} of {self._plan.seconds:g} s, {counts}, {self._in_flight:,} under way"
                )
            await asyncio.sleep(_PROGRESS_SECONDS)
