import asyncio
import contextlib
import sys

import pytest

from inferfleet.runtime.process import Child, cancel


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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has timer slack")
async def test_a_child_gets_the_timer_slack_that_is_asked_for(tmp_path):
    with (tmp_path / "said").open("w") as said:
        await Child(["cat", "/proc/self/timerslack_ns"], timer_slack_ns=123_000, stdout=said).wait()
    assert (tmp_path / "said").read_text() == "123000\n"
