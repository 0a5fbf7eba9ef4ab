import asyncio
import time

PATIENCE = 30


def wait_until(condition, seconds=PATIENCE):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return value


async def until(condition, seconds=PATIENCE):
    """The same, while the event loop runs on."""
    return await asyncio.to_thread(wait_until, condition, seconds)
