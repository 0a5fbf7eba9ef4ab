"""How many instances a model's load needs. A follower asks the relay, whose one survey serves them all."""

import asyncio

import msgpack

from ...schemas.wire.messages import pack
from ..catalog import Catalog
from ..nats.bus import BROKER_ERRORS, Bus
from ..nats.wire import Message
from ..process import spawn
from .survey import Survey

# Less than a worker waits between two questions, so that it never gets one answer twice.
_SHARED_SECONDS = 0.4
_ANSWER_SECONDS = 3.0


class Wanted:
    def __init__(self, bus: Bus, catalog: Catalog, survey: Survey) -> None:
        self._bus, self._catalog, self._survey = bus, catalog, survey
        # By model, a survey for followers that is under way or has just ended.
        self._shared: dict[str, asyncio.Task[int | None]] = {}

    async def start(self) -> None:
        await self._bus.subscribe(self._bus.names.internal("wanted", self._catalog.me.id), self._hear_question)

    async def instances_of(self, model: str) -> int | None:
        """None where that cannot be told now."""
        if not (relay := self._catalog.membership.follows):
            return await self._take_survey(model)
        try:
            answer = await self._bus.request(self._bus.names.internal("wanted", relay), model.encode(), _ANSWER_SECONDS)
        except BROKER_ERRORS:
            return None
        return msgpack.unpackb(answer.data)

    async def _take_survey(self, model: str) -> int | None:
        signals = (await self._survey.take([model])).signals
        return signals[0].wanted_instances if signals else None

    def _hear_question(self, question: Message) -> None:
        if not self._bus.may_answer(question.reply):
            return
        model = question.data.decode(errors="replace")
        if (survey := self._shared.get(model)) is None:
            survey = self._shared[model] = spawn(self._take_survey(model))
            survey.add_done_callback(lambda _: survey.get_loop().call_later(_SHARED_SECONDS, self._shared.pop, model))
        survey.add_done_callback(lambda done: done.cancelled() or self._bus.send(question.reply, pack(done.result())))
