import asyncio
import contextlib

from inferfleet.runtime.process import cancel


async def test_a_task_that_swallows_a_cancellation_still_ends():
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    task = asyncio.ensure_future(stubborn())
    await asyncio.sleep(0)
    cancel(task)
    await asyncio.wait([task], timeout=30)
    assert task.cancelled()
