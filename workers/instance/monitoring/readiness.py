"""Answers gateways that ask a model's own `is_ready`, on a thread of its own so that a long batch does not delay it."""

import asyncio
from collections.abc import Callable

from ....runtime.nats.bus import Bus
from ....runtime.nats.wire import Message
from ...model.outcomes import MODEL_FAULTS


async def serve_readiness(bus: Bus, is_ready: Callable[[], object]) -> str:
    """Returns the subject to ask. The answer is empty for ready, and otherwise the reason."""
    # Those who ask during a call share its result.
    askers: list[str] = []

    def why_not() -> str:
        try:
            verdict = is_ready()
        except MODEL_FAULTS as error:
            return f"its is_ready raised {type(error).__name__}: {error}"
        return "" if verdict is True else f"its is_ready returned {verdict if verdict is False else 'no boolean'}"

    def answer(call: asyncio.Future[str]) -> None:
        for subject in askers:
            bus.send(subject, call.result()[:1000].encode(errors="replace"))
        askers.clear()

    def hear(message: Message) -> None:
        if bus.may_answer(message.reply) and len(askers) < 10_000:
            if not askers:
                asyncio.get_running_loop().run_in_executor(None, why_not).add_done_callback(answer)
            askers.append(message.reply)

    await bus.subscribe(subject := bus.new_inbox(), hear)
    return subject
