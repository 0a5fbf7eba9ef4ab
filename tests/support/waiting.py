import asyncio
import time

PATIENCE = 30


def wait_until(condition, seconds=PATIENCE):
    """Returns the condition's first true value."""
    started = asked = time.monotonic()
    while not (value := condition()):
        now = time.monotonic()
        assert now < started + seconds, f"still false after {seconds} s"
        # Asking can cost as much as a scrape, and the cores are needed by what is waited for.
        time.sleep(min(0.1, max(0.01, 3 * (now - asked), (now - started) / 20)))
        asked = time.monotonic()
    return value


async def until(condition, seconds=PATIENCE):
    """The same, while the event loop runs on."""
    return await asyncio.to_thread(wait_until, condition, seconds)
