"""Ensembles. Each step is a request in its own model's queue, so it batches and scales with that model's other work."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

from ....runtime.process import spawn, wait_for_event
from ....schemas.config.ensemble import check_steps, is_described, note_streams
from ....schemas.config.model_config import Config, is_decoupled
from ....schemas.config.steps import Step, ordered_steps, split_by_stream, steps_for
from ....schemas.errors import InferenceError
from ....schemas.fleet.catalog import State
from ....schemas.wire.messages import Request, pack
from ...instance.record import Record
from ...model.nested_calls import NestedCalls
from ...model.outcomes import Pending
from ...model.parents import CALL_TERMS
from ...model.response_queue import Piece
from ..base import Backend, Context
from .pipeline import Pipeline
from .streaming import StreamedRequest
from .values import Values

_REMEMBERED_PLANS = 256
# Equal for requests that can go through the steps together.
_form_of = attrgetter("rows", "request.outputs", *CALL_TERMS)


class EnsembleBackend(Backend):
    may_keep_state, only_forwards = False, True

    def __init__(self, config: Config, context: Context) -> None:
        self._config, self._host, self._steps = config, context.host, ordered_steps(config)
        self._link = self._host.submit(self._host.linked()).result()
        known = self._host.submit(self._learn_steps()).result()
        # The scheduler has checked the steps that describe themselves, against the versions that it is loading.
        check_steps(config, {number: theirs for number, (theirs, was_checked) in known.items() if not was_checked})
        note_streams(config, {number: theirs for number, (theirs, _) in known.items()})
        self._decoupled = {number for number, (theirs, _) in known.items() if is_decoupled(theirs)}
        self._plans: dict[tuple[str, ...], list[list[Step]]] = {}

    async def _learn_steps(self) -> dict[int, tuple[Config, bool]]:
        changed, known = asyncio.Event(), dict[int, tuple[Config, bool]]()
        self._link.catalog.on_change.append(changed.set)
        for step in self._steps:
            self._link.announce(step.model)
            while (found := _describe(self._link, step)) is None:
                changed.clear()
                await wait_for_event(changed, None if self._link.catalog.has_heard_everyone else 1.0)
            known[step.number] = found
        self._link.catalog.on_change.remove(changed.set)
        return known

    def gather(self, requests: list[Request]) -> list[Record]:
        records = {id(record.request): record for record in self._host.running_records()}
        return [records[id(request)] for request in requests]

    def run(self, batch: list[Record]) -> None:
        if is_decoupled(self._config):
            for record in batch:
                response_queue = self._host.response_queue(record.request)
                response_queue.holds_sequence = record.step is not None
                spawn(self._stream(record, response_queue.handle()))
            return
        for _, alike in groupby(batch, _form_of):
            values = Values.given(self._config, records := list(alike))
            (steps,) = self._plan(records[0].request.outputs)
            Pipeline(self._link, steps, values, partial(self._answer, values, time.monotonic())).start()

    def scatter(self, produced: Any, requests: list[Request]) -> Sequence[Pending]:
        return [Pending.LATER] * len(requests)

    def _answer(self, values: Values, started: float, records: list[Record], error: InferenceError | None) -> None:
        outcomes = [self._as_own(error)] * len(records) if error else values.take_results(self._config, records)
        self._host.answer_forwarded(records, outcomes, started)

    async def _stream(self, record: Record, _handle: object) -> None:
        try:
            await StreamedRequest(self._link, self._config, record).run(self._plan(record.request.outputs))
        except InferenceError as error:
            record.request.response_queue.put(Piece(self._as_own(error), True))

    def _as_own(self, error: InferenceError) -> InferenceError:
        # The first words are Triton's.
        return error.within(f"in ensemble '{self._config['name']}', ")

    def _plan(self, outputs: tuple[str, ...]) -> list[list[Step]]:
        if outputs not in self._plans:
            if len(self._plans) >= _REMEMBERED_PLANS:
                self._plans.clear()
            self._plans[outputs] = split_by_stream(steps_for(self._steps, outputs), self._decoupled)
        return self._plans[outputs]


def _describe(link: NestedCalls, step: Step) -> tuple[Config, bool] | None:
    """A step's configuration, and whether its tensors were written down. None until it is known."""
    view = link.catalog.view
    spec = (view.specs or {}).get(step.model)
    if spec is None or spec.error or (version := spec.version_for(step.version)) not in spec.versions:
        return None
    if version is not None and (completed := view.configs.get((step.model, version))):
        return completed, is_described(spec.config)
    if not is_described(spec.config):
        # If it sleeps, nothing else would load it.
        link.bus.send(link.bus.names.internal("wake"), pack([step.model, version]))
    # Loading may yet make it decoupled, so what is written counts only where it is not being loaded.
    state = view.status(spec, version).state
    is_waited_for = state is State.LOADING or (state is State.ABSENT and not link.catalog.has_heard_everyone)
    return (spec.config, True) if is_described(spec.config) and not is_waited_for else None


BACKEND = EnsembleBackend
