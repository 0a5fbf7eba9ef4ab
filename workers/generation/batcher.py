"""An instance that generates text. Its generator forms the batches, so this only decides what to take, and when.

A request is pulled, tokenized, offered to the peers, and started. The next is pulled only after that, and only while
the generator has room. So the rest stay in the queue, where autoscalers see them and any instance can take them.
"""

import time
from collections.abc import Callable
from math import inf
from typing import Any

from ...runtime.nats.bus import Bus
from ...runtime.process import spawn
from ...runtime.telemetry import stats
from ...scheduler.policy import pulling
from ...scheduler.policy.affinity import Bid
from ...scheduler.policy.costs import Saturation
from ...schemas.errors import InferenceError, cancelled
from ...schemas.wire.generation import parse_generation
from ..instance.batcher import Work
from ..instance.queue_batcher import QueueBatcher
from ..instance.record import Record
from ..launch import Launch
from ..ledger import CAPACITY, Ledger
from ..model.loaded import Model
from .answers import ChunkWriter
from .generator import Generator, Run
from .metrics import Metrics
from .orphans import OrphanWatch
from .prompts import Prompts
from .routing import Routing

# How long a request that turns out too large for the room here is kept from the peers.
_HOLD_SECONDS = 0.25


class GenerationBatcher(QueueBatcher):
    def __init__(self, bus: Bus, launch: Launch, model: Model, ledger: Ledger, execute: Callable[[Work], None]) -> None:
        super().__init__(bus, launch, model, ledger, execute)
        assert isinstance(model.backend, Generator)
        self._generator, self._metrics = model.backend, Metrics(launch)
        self._prompts = Prompts(model.config, self._generator)
        self._routing = Routing(bus, launch, self._bid, self._take_from_peer)
        self._orphans = OrphanWatch(
            bus, launch, self._generator, self._open_records, self._record_of, self._end, self._note_orphan
        )
        # Those of `_waiting` that are ready to start, and since when.
        self._prepared: dict[Record, tuple[Run, float]] = {}
        self._started: dict[Record, Run] = {}
        self._saturation = Saturation()
        # After a hand-back for want of room, until a request ends. Otherwise the same one would come straight back.
        self._is_too_full = False

    async def start(self) -> dict[str, Any]:
        def wake() -> None:
            self._loop.call_soon_threadsafe(self._wake)

        self._generator.on_change = wake
        await self._generator.begin(self._execute)
        await self._prompts.serve_counts(self._bus, self._launch.version)
        await self._routing.start()
        await self._orphans.start()
        return await super().start()

    def hear_from_supervisor(self, *arguments: Any, ready_peers: int = 0, **rest: Any) -> None:
        self._routing.peers = ready_peers
        super().hear_from_supervisor(*arguments, **rest)

    def _enqueue(self, records: list[Record]) -> None:
        super()._enqueue(records)
        for record in records:
            spawn(self._prepare(record, may_move=not record.is_quarantined and not record.delayed))

    def _take_from_peer(self, record: Record) -> None:
        if self._responder.traces:
            self._responder.traces.begin(record, record.request.trace or {})
        if record.envelope.reply in self._intake.cancellations:
            self._responder.fail(record, cancelled())
            return
        super()._enqueue([record])
        spawn(self._prepare(record, may_move=False))
        self._wake()

    async def _prepare(self, record: Record, may_move: bool) -> None:
        try:
            generation, tokens = await self._prompts.prepare(parse_generation(record.request))
        except InferenceError as error:
            self._end(record, error)
            return
        place = await self._routing.better_place(tokens, generation.cache_scope) if may_move and tokens else None
        if record not in self._waiting:
            return
        if place and self._routing.hand_over(record, place):
            record.is_ended = True
            self._waiting.remove(record)
            if self._responder.traces:
                self._responder.traces.end(record, handed_over=True)
        else:
            answer = ChunkWriter(record, generation, self._model.host.response_queue(record.request), self._metrics)
            self._prepared[record] = Run(generation, tokens, answer.emit), time.monotonic()
        self._wake()

    def _bid(self, address: str, tokens: list[int], salt: str) -> Bid:
        has_room = not self._is_too_full and self._generator.has_room(None)
        requests = len(self._started) + len(self._waiting)
        return Bid(address, self._generator.cached_length(tokens, salt), requests, has_room)

    def _record_of(self, run: Run) -> Record | None:
        return next((record for record, own in self._started.items() if own is run), None)

    def _note_orphan(self, kind: str) -> None:
        self._ledger.stats.row[stats.ORPHANS[kind]] += 1

    def _end(self, record: Record, error: InferenceError) -> None:
        self._end_where(lambda other: other is record, lambda: error)

    def _step(self) -> None:
        for record in [record for record in self._started if record.is_ended]:
            self._generator.abort(self._started.pop(record))
            self._is_too_full = False
            self._saturation.note_end(not record.request.is_abandoned)
        super()._step()
        self._routing.is_bidding = not (self._is_paused or self._is_draining)
        self._prepared = {record: self._prepared[record] for record in self._waiting if record in self._prepared}
        load = self._generator.load()
        self._metrics.note_load(load._replace(waiting=load.waiting + len(self._waiting)))
        self._orphans.note_change()

    def _advance(self, now: float) -> None:
        if self._is_paused or self._is_full():
            self._hand_back_waiting()
            return
        while self._waiting and (prepared := self._prepared.get(self._waiting[0])):
            run, since = prepared
            if not self._waits_for_suspect() and self._generator.has_room(run):
                self._start(self._waiting.pop(0), run, now)
                continue
            if not self._pace.is_alone:
                if now >= since + _HOLD_SECONDS:
                    self._hand_back_waiting()
                    self._is_too_full = bool(self._started)
                self._next_step.set(since + _HOLD_SECONDS if self._waiting else inf)
            break
        is_full = self._is_too_full or not self._generator.has_room(None)
        is_saturated = bool(self._started) and (is_full or any(record in self._prepared for record in self._waiting))
        self._ledger.vitals[CAPACITY] = self._saturation.requests_per_second(now, is_saturated)
        if not is_full and not self._waiting and not any(self._intake.fetching.values()):
            self._pull_one(now)

    def _start(self, record: Record, run: Run, now: float) -> None:
        self._sampler.monitor.stir()
        self._started[record] = run
        self._streams.adopt(record, now, 0, is_in_model=True)
        self._generator.start(run)

    def _pull_one(self, now: float) -> None:
        most_urgent = min((feed.priority for feed in self._feeds if feed.backlog), default=inf)
        for feed in self._feeds:
            if feed.priority <= most_urgent:
                if now >= feed.free_at():
                    # A backlog may have gone elsewhere, and only a no-wait pull says so at once.
                    feed.pull(
                        pulling.no_wait_pull(1) if feed.backlog else pulling.Pull(1, pulling.STANDING_SECONDS), now
                    )
                self._next_step.set(feed.free_at())
