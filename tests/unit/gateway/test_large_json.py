"""Who gets the few processes that read large JSON."""

import asyncio
import threading

from inferfleet.gateway.http import large_json
from support.waiting import PATIENCE


async def test_a_live_request_does_not_wait_behind_background_ones(monkeypatch):
    live_has_run = threading.Event()
    monkeypatch.setattr(large_json, "_run", lambda work, arguments: work(*arguments))
    jobs = [large_json.run_apart(live_has_run.wait, PATIENCE, is_background=True) for _ in range(3)]
    assert await asyncio.gather(*jobs, large_json.run_apart(live_has_run.set)) == [True] * 3 + [None]
