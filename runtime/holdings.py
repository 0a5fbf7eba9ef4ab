"""Asks workers which of a model's queued requests are running. The broker knows only that they were delivered."""

import asyncio

import msgpack

from ..schemas.catalog import State
from .bus import BROKER_ERRORS
from .role import Role

_ANSWER_SECONDS = 0.2


async def running_numbers(role: Role, model: str) -> set[int] | None:
    """Their numbers in the queue, or None if a worker did not say."""
    workers = [
        member.id
        for member in role.catalog.view.members.values()
        if any(report.model == model and report.state != State.ASLEEP for report in member.instances)
    ]
    asks = [role.bus.request(role.bus.names.running(worker), model.encode(), _ANSWER_SECONDS) for worker in workers]
    numbers: set[int] = set()
    for reply in await asyncio.gather(*asks, return_exceptions=True):
        if isinstance(reply, BROKER_ERRORS):
            return None
        if isinstance(reply, BaseException):
            raise reply
        numbers.update(msgpack.unpackb(reply.data))
    return numbers
