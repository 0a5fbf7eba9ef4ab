"""Runs stored jobs and tasks, in every gateway's primary process. It does nothing while the queue is empty."""

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from math import inf

import msgpack

from ...runtime.alarm import Alarm
from ...runtime.jobs.calls import as_store_away
from ...runtime.jobs.janitor import Janitor
from ...runtime.jobs.queue import ACK_WAIT_SECONDS, JOB, JobLane, lane_lengths
from ...runtime.jobs.store import STOP
from ...runtime.logs import Throttle, log
from ...runtime.nats.jetstream import Delivery
from ...runtime.nats.wire import Message
from ...runtime.process import cancel, spawn, wait_for_event
from ...runtime.queue.queues import ACK, HAND_BACK, STILL_WORKING
from ...scheduler.policy.admission import Supply
from ...scheduler.policy.batching import BatchRule
from ...scheduler.policy.job_shares import least_window
from ...schemas.errors import InferenceError
from ...schemas.fleet.catalog import State
from ...schemas.jobs import QueueEntry, Task, decode
from ...schemas.wire.generation import generates_text
from ..budget import Budget
from ..core import Core
from ..grants import Grant
from ..http.server.request import HttpRequest
from .attempt import Attempt
from .window import Window

_TASKS_AT_ONCE = 256
# An engine batches by itself, and does not say how many. These are the defaults of ours.
_SEQUENCES_ON_CPU, _SEQUENCES_ON_GPU = 64, 256
# Of --max-buffered-bytes.
_MEMORY_SHARE = 4
_VOUCH_SECONDS = ACK_WAIT_SECONDS / 4
_SHORTEST_LOOK_SECONDS, _LONGEST_LOOK_SECONDS, _LONGEST_SWEEP_SECONDS = 0.5, 8.0, 30.0
_LAST_WRITES_SECONDS = 1.5


@dataclass(slots=True)
class _Held:
    ack_subject: str
    since: float
    task: asyncio.Task[None]
    is_job: bool


class Runner:
    def __init__(self, core: Core, serve: Callable[[HttpRequest, Grant], None]) -> None:
        self.core, self.serve, self._bus = core, serve, core.bus
        self.budget = Budget(core.settings.max_buffered_bytes // _MEMORY_SHARE)
        self.unstored = Counter[str]()
        self.is_stopping = False
        self._windows: dict[tuple[str, ...], Window] = {}
        # By an entry's identity, and by a job's id.
        self._held: dict[str, _Held] = {}
        self._attempts: dict[str, Attempt] = {}
        # By model, for as long as the catalog is unchanged.
        self._sizes: dict[str, int] = {}
        # Oldest first.
        self._gateways: list[str] = []
        self._may_have_entries, self._may_have_waste = asyncio.Event(), asyncio.Event()
        self._next_vouch, self._throttle = Alarm(self._vouch), Throttle()
        self._loops: list[asyncio.Task[None]] = []
        self._janitor = Janitor(core.jobs)

    @property
    def _is_oldest(self) -> bool:
        return self._gateways[:1] == [self.core.role.catalog.me.id]

    async def start(self) -> None:
        catalog = self.core.role.catalog
        await self._bus.subscribe(self._bus.names.internal("job-stored"), self._hear_of_entries)
        await self._bus.subscribe(self._bus.names.internal("job-runner", catalog.me.id), self._hear_question)
        catalog.on_change.append(self._follow_catalog)
        self._bus.on_reconnect.append(self._catch_up)
        self._follow_catalog()
        self._loops = [spawn(self._watch()), spawn(self._tidy())]

    async def stop(self, deadline: float) -> None:
        """Takes no more, lets running jobs end until the deadline, and hands the rest back for other gateways."""
        self.is_stopping = True
        for loop in self._loops:
            cancel(loop)
        if jobs := [held.task for held in self._held.values() if held.is_job]:
            await asyncio.wait(jobs, timeout=max(0.0, deadline - time.monotonic()))
        for attempt in self._attempts.values():
            attempt.stop()
        if rest := [held.task for held in self._held.values()]:
            await asyncio.wait(rest, timeout=_LAST_WRITES_SECONDS)
        for held in self._held.values():
            cancel(held.task)
            self._bus.send(held.ack_subject, HAND_BACK)

    def _follow_catalog(self) -> None:
        members = sorted(
            (m.started_at, m.id) for m in self.core.view.members.values() if m.role == "gateway" and not m.is_secondary
        )
        if self._gateways != (gateways := [member for _, member in members]):
            self._gateways = gateways
            self._stir()
        self._sizes.clear()
        for window in self._windows.values():
            window.fill()

    def _stir(self) -> None:
        self._may_have_entries.set()
        self._may_have_waste.set()

    def _catch_up(self) -> None:
        self._stir()
        for attempt in self._attempts.values():
            spawn(attempt.stop_if_ended(), is_vital=False)

    def _hear_of_entries(self, message: Message) -> None:
        self._stir()
        for fields in msgpack.unpackb(message.data):
            self._wake(JobLane(*fields))

    def _hear_question(self, message: Message) -> None:
        """Says whether a job is being run here, and stops it if that is asked."""
        if (attempt := self._attempts.get(message.data.partition(b" ")[2].decode())) and message.data.startswith(STOP):
            attempt.stop()
        if self._bus.may_answer(message.reply):
            self._bus.send(message.reply, b"yes" if attempt else b"")

    def _wake(self, lane: JobLane) -> None:
        if lane.kind != JOB and lane.name not in self.core.jobs.queue.handlers:
            return
        if (window := self._windows.get(key := _window_of(lane))) is None:
            size = functools.partial(self._size_for, lane.name) if lane.kind == JOB else lambda: _TASKS_AT_ONCE
            window = self._windows[key] = Window(self, size)
        window.wake(lane)

    def may_serve(self, lane: JobLane) -> bool:
        return not self.is_stopping and not (lane.kind == JOB and self.unstored[lane.tenant])

    def _size_for(self, model: str) -> int:
        """0 while a model does not serve, so that its jobs stay queued. One that is asleep is woken by them."""
        if (size := self._sizes.get(model)) is not None:
            return size
        view, size = self.core.view, 0
        if (spec := (view.specs or {}).get(model)) and (version := spec.version_for(None)) is not None:
            supply, config = Supply.of(view, model, version), view.config_of(spec, version)
            rows = BatchRule.of(config).max_rows
            instances = max(1, supply.most_running // rows)
            if generates_text(config):
                is_on_gpu = any(group["kind"] == "KIND_GPU" for group in config["instance_group"])
                rows = _SEQUENCES_ON_GPU if is_on_gpu else _SEQUENCES_ON_CPU
            if any(view.status(spec, one).state is State.READY for one in spec.versions):
                size = least_window(instances * rows, len(self._gateways))
        self._sizes[model] = size
        return size

    async def _watch(self) -> None:
        """Looks at the queue while it holds anything, since no notice tells of an entry that has fallen due again."""
        pause, before = _SHORTEST_LOOK_SECONDS, None
        while True:
            self._may_have_entries.clear()
            lengths = None
            with contextlib.suppress(InferenceError), as_store_away():
                lengths = await lane_lengths(self._bus)
                needed = set(map(_window_of, lengths))
                self._windows = {key: one for key, one in self._windows.items() if key in needed or not one.is_idle}
                for lane in lengths:
                    self._wake(lane)
                if lengths and lengths == before and self._is_oldest:
                    await self._janitor.queue.requeue_skipped(lengths)
            pause, before = min(1.5 * pause, _LONGEST_LOOK_SECONDS) if lengths == before else 0.0, lengths
            pause = max(pause, _SHORTEST_LOOK_SECONDS)
            await asyncio.sleep(_SHORTEST_LOOK_SECONDS)
            if await wait_for_event(self._may_have_entries, None if lengths == {} else pause - _SHORTEST_LOOK_SECONDS):
                before = None

    async def _tidy(self) -> None:
        """Runs the janitor while this is the oldest gateway."""
        limits = self.core.jobs.limits
        pause = min(limits.job_retention, limits.job_timeout, 4 * _LONGEST_SWEEP_SECONDS) / 4
        while True:
            self._may_have_waste.clear()
            due = inf
            if self._is_oldest:
                try:
                    due = await self._janitor.sweep(time.time())
                except Exception as error:
                    due = time.time() + self._note_failure(error)
                await asyncio.sleep(max(pause, _SHORTEST_LOOK_SECONDS))
            await wait_for_event(self._may_have_waste, None if due == inf else due - time.time())

    def _note_failure(self, error: Exception) -> float:
        """Logs what was not expected. Returns the seconds after which to try again."""
        if isinstance(error, InferenceError):
            if self._bus.is_connected and self._throttle.allows(error.code):
                log.warning("jobs are held up; still trying", reason=error.message)
            return 1.0
        if self._throttle.allows(type(error)):
            log.error("cannot work on a job", exc_info=error)
        return _LONGEST_SWEEP_SECONDS

    def begin(self, window: Window, lane: JobLane, entry: Message) -> None:
        if held := self._held.get(identity := Delivery.parse(entry.reply).identity):
            held.ack_subject = entry.reply
        elif self.is_stopping:
            self._bus.send(entry.reply, HAND_BACK)
        else:
            window.taken += 1
            work = self._run_job if lane.kind == JOB else self._run_task
            task = spawn(self._hold(identity, window, lane, work(window, lane, entry.data)), is_vital=False)
            self._held[identity] = _Held(entry.reply, now := time.monotonic(), task, lane.kind == JOB)
            self._next_vouch.set(now + _VOUCH_SECONDS)

    async def _hold(self, identity: str, window: Window, lane: JobLane, work: Awaitable[float | None]) -> None:
        try:
            delay = await work
        except Exception as error:
            delay = self._note_failure(error)
            window.pause(lane)
        ack_subject = self._held.pop(identity).ack_subject
        if delay is None:
            self._bus.send(ack_subject, ACK)
            return
        self._bus.send(ack_subject, b'%b {"delay": %d}' % (HAND_BACK, delay * 1e9) if delay else HAND_BACK)
        asyncio.get_running_loop().call_later(delay + 0.05, self._wake, lane)

    async def _run_job(self, window: Window, lane: JobLane, data: bytes) -> float | None:
        attempt = Attempt(self, window, lane)
        try:
            # A job has two entries where its submitter could not be sure of the first.
            if self._attempts.setdefault(job_id := decode(data, QueueEntry).id, attempt) is not attempt:
                return ACK_WAIT_SECONDS
            try:
                return await attempt.run(job_id)
            finally:
                del self._attempts[job_id]
        finally:
            attempt.leave_window()

    async def _run_task(self, window: Window, lane: JobLane, data: bytes) -> float | None:
        try:
            return await self.core.jobs.queue.handlers[lane.name](Task.of(lane.tenant, decode(data, QueueEntry)))
        finally:
            window.free_place()

    def _vouch(self) -> None:
        now = time.monotonic()
        for held in self._held.values():
            if now - held.since > _VOUCH_SECONDS / 2:
                self._bus.send(held.ack_subject, STILL_WORKING)
        if self._held:
            self._next_vouch.set(now + _VOUCH_SECONDS)


def _window_of(lane: JobLane) -> tuple[str, ...]:
    """Tenants share a model, and have a window each for their tasks, which may wait on anything."""
    return lane[:2] if lane.kind == JOB else lane[:3]
