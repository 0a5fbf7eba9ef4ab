"""Waits for a model's next request without polling, and without hearing every one."""

import asyncio

from ..nats.bus import Bus, retry
from . import queues


async def next_arrival(bus: Bus, model: str) -> None:
    """Waits until a model's queue holds a request. It also returns after a reconnection, which may have hidden one."""
    rung, subscriptions = asyncio.Event(), []

    async def listen() -> None:
        subject = bus.names.infer(model)
        for pattern in (subject, f"{subject}.>")[len(subscriptions) :]:
            subscriptions.append(await bus.subscribe(pattern, lambda _: rung.set(), once=True))
        if (await queues.state_of(bus, model)).messages:
            rung.set()

    bus.on_reconnect.append(rung.set)
    try:
        await retry(listen, f"watch the queue of {model}")
        await rung.wait()
    finally:
        bus.on_reconnect.remove(rung.set)
        for subscription in subscriptions:
            await bus.unsubscribe(subscription)
