"""Asks workers which of a model's queued requests they hold. The broker knows only that they were delivered."""

import asyncio
from typing import NamedTuple

import msgpack

from ...schemas.fleet.catalog import State
from ..nats.bus import BROKER_ERRORS
from ..role import Role

_ANSWER_SECONDS = 0.2


class Held(NamedTuple):
    """The requests that workers hold, by their numbers in the queue."""

    running: set[int]
    waiting: set[int]


async def ask_workers(role: Role, model: str) -> Held | None:
    """Asks every worker which of a model's requests it holds. None if one of them did not answer."""
    workers = [
        member.id
        for member in role.catalog.view.members.values()
        if any(report.model == model and report.state != State.ASLEEP for report in member.instances)
    ]
    asks = [role.bus.request(role.bus.names.holdings(worker), model.encode(), _ANSWER_SECONDS) for worker in workers]
    held = Held(set(), set())
    for reply in await asyncio.gather(*asks, return_exceptions=True):
        if isinstance(reply, BROKER_ERRORS):
            return None
        if isinstance(reply, BaseException):
            raise reply
        for numbers, theirs in zip(held, msgpack.unpackb(reply.data), strict=True):
            numbers.update(theirs)
    return held
