"""The batch policy for text generation. The generator forms the batches, so this decides what it takes, and when.

A request is pulled, tokenized, offered to the peers, and started. The next is pulled only after that, and only while
the generator has room. So the rest stay in the queue, where autoscalers see them and any instance can take them.
"""

import asyncio
import time
from collections.abc import Awaitable
from functools import partial
from math import inf
from typing import TypeVar

from ...runtime.process import spawn
from ...scheduler.policy.affinity import Bid
from ...scheduler.policy.costs import Saturation
from ...schemas.errors import InferenceError, cancelled
from ...schemas.wire.generation import Generation, Task, parse_generation
from ..instance.loop import Loop, Stage
from ..instance.queue_source import QueueSource
from ..instance.record import PREPARING, STREAMING, Record
from ..instance.table import Ending
from ..ledger import CAPACITY
from ..model.outcomes import Execution
from .answers import ChunkWriter
from .generator import Generator, Run
from .metrics import Metrics
from .orphans import OrphanWatch
from .prompts import Prompts
from .routing import Routing

# How long a request that turns out too large for the room here is kept from the peers.
_HOLD_SECONDS = 0.25
# A request that takes longer to prepare lets others pass it. Only so many do, or they would empty the queue.
_SLOW_SECONDS, _MOST_ASIDE = 0.02, 16

T = TypeVar("T")


class Generations:
    def __init__(self, loop: Loop, source: QueueSource, next_stage: Stage) -> None:
        assert isinstance(loop.model.backend, Generator)
        self._loop, self._table, self._source, self._next_stage = loop, loop.table, source, next_stage
        self._generator, self._metrics = loop.model.backend, Metrics(loop.launch)
        self._prompts = Prompts(loop.model.config, self._generator)
        self._routing = Routing(loop.bus, loop.launch, self._bid, self._take_from_peer)
        self._orphans = OrphanWatch(loop, self._generator, self._record_of)
        # The run of each waiting request, and since when it has waited.
        self._prepared: dict[Record, tuple[Run, float]] = {}
        self._started: dict[Record, Run] = {}
        self._saturation = Saturation()
        # After a hand-back for want of room, until a request ends. Otherwise the same one would come straight back.
        self._is_too_full = False
        loop.on_start.append(self._begin)
        loop.table.on_finish.append(self._abort)

    async def _begin(self) -> None:
        self._generator.on_change = partial(asyncio.get_running_loop().call_soon_threadsafe, self._loop.wake)
        await self._generator.begin(self._loop.execute)
        await self._prompts.serve_counts(self._loop.bus, self._loop.launch.version)
        await self._routing.start()
        await self._orphans.start()

    def prepare(self, records: list[Record]) -> None:
        """The stage that tokenizes a request, and passes it to a peer that has its prefix."""
        for record in records:
            spawn(self._prepare(record, may_move=not record.is_quarantined and not record.delayed))

    def _take_from_peer(self, record: Record) -> None:
        self._table.add([record])
        if traces := self._loop.replies.traces:
            traces.begin(record, record.request.trace or {})
        if record.envelope.reply in self._source.intake.cancellations:
            self._loop.replies.fail([record], cancelled())
        else:
            spawn(self._prepare(record, may_move=False))
            self._loop.wake()

    async def _prepare(self, record: Record, may_move: bool) -> None:
        try:
            generation = parse_generation(record.request)
            if generation.task is Task.GENERATE:
                await self._prepare_run(record, generation, may_move)
            else:
                answer = await self._aside(record, self._prompts.convert(generation))
                self._make_ready(record, generation, None, answer)
        except InferenceError as error:
            self._loop.replies.fail([record], error)
        self._loop.wake()

    async def _prepare_run(self, record: Record, generation: Generation, may_move: bool) -> None:
        generation, tokens = await self._prompts.prepare(generation)
        # A prompt that is scored is computed whole, wherever it is cached.
        may_move = may_move and generation.sampling.prompt_logprobs is None
        place = await self._routing.better_place(tokens, generation.cache_scope) if may_move and tokens else None
        if record.is_ended:
            return
        if place and self._routing.hand_over(record, place):
            self._table.finish([record], Ending.HANDED_OVER)
            return
        planning = self._prompts.plan(
            generation, tokens, lambda took: self._loop.meter.spend(generation.tenant, took, 0, 0)
        )
        plan = await (self._aside(record, planning) if generation.is_constrained else planning)
        self._make_ready(record, generation, tokens, plan)

    async def _aside(self, record: Record, work: Awaitable[T]) -> T:
        """Awaits work on a request. Once that has proved slow, other requests are pulled meanwhile."""

        def step_aside() -> None:
            record.is_slow = sum(one.is_slow for one in self._table.in_state(PREPARING)) < _MOST_ASIDE
            self._loop.wake()

        timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, step_aside)
        try:
            return await work
        finally:
            timer.cancel()
            record.is_slow = False

    def _make_ready(self, record: Record, generation: Generation, tokens: list[int] | None, plan: object) -> None:
        if not record.is_ended:
            response_queue = self._loop.model.host.response_queue(record.request)
            writer = ChunkWriter(record, generation, tokens or [], response_queue, self._metrics)
            spend = partial(self._loop.meter.spend, record.request.tenant)
            run = Run(generation, tokens, writer.emit, plan, spend, record.is_background)
            self._prepared[record] = run, time.monotonic()
            self._next_stage([record])

    def _bid(self, address: str, tokens: list[int], salt: str) -> Bid:
        has_room = not self._is_too_full and self._generator.has_room(None)
        return Bid(address, self._generator.cached_length(tokens, salt), len(self._table), has_room)

    def _record_of(self, run: Run) -> Record | None:
        return next((record for record, own in self._started.items() if own is run), None)

    def _abort(self, records: list[Record], ending: Ending, _error: object) -> None:
        for record in records:
            self._prepared.pop(record, None)
            if run := self._started.pop(record, None):
                self._generator.abort(run)
                self._is_too_full = False
                self._saturation.note_end(ending is Ending.ANSWERED and run.generation.task is Task.GENERATE)

    def advance(self, now: float) -> None:
        is_open = not self._source.rest_if_closed()
        if is_open:
            self._start_what_fits(now)
            source, waiting = self._source, self._table.waiting
            is_full = self._is_too_full or not self._generator.has_room(None)
            if source.has_background:
                source.background_room = int(not waiting and self._generator.has_spare_room(None))
            is_saturated = is_full or bool(waiting) or bool(source.backlog and not source.background_room)
            capacity = self._saturation.requests_per_second(now, bool(self._started) and is_saturated)
            self._loop.ledger.vitals[CAPACITY] = capacity
            # A background request that waits for room holds up no live one.
            if not (is_full or (waiting and not waiting[0].is_background) or source.arriving):
                source.pull_one(now)
        self._routing.is_bidding, self._routing.peers = is_open, self._loop.briefing.ready_peers
        load, held = self._generator.load(), len(self._table.waiting) + self._table.counts[PREPARING]
        self._metrics.note_load(load._replace(waiting=load.waiting + held))
        self._orphans.note_change()

    def _start_what_fits(self, now: float) -> None:
        loop, table = self._loop, self._table
        while table.waiting:
            run, since = self._prepared[record := table.waiting[0]]
            has_room = self._generator.has_spare_room if record.is_background else self._generator.has_room
            if loop.waits_for_quarantined() or not has_room(run):
                break
            loop.replies.sampler.monitor.stir()
            self._started[record] = run
            table.move([record], STREAMING)
            loop.streams.follow(record, now, 0, is_in_model=True)
            if run.generation.task is Task.GENERATE:
                self._generator.start(run)
            else:
                run.emit(run.plan)
        else:
            return
        if not self._source.pace.is_alone:
            if now >= since + _HOLD_SECONDS:
                table.finish(table.waiting, Ending.HANDED_BACK)
                self._is_too_full = bool(self._started) and not record.is_background
            loop.next_step.set(since + _HOLD_SECONDS if table.waiting else inf)

    def batch_ended(self, batch: list[Record], executions: list[Execution]) -> None:
        raise TypeError("a generator takes no batches")
