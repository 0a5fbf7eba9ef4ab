"""Calls webhooks. Each is a task in the queue of jobs, so it is tried again whatever restarts."""

import importlib.util
import random
import time
from collections import Counter
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import orjson

from ....runtime.jobs.service import Jobs
from ....runtime.logs import Throttle, log
from ....runtime.process import StartError
from ....schemas.batches import BATCH, BatchRecord
from ....schemas.errors import InferenceError
from ....schemas.jobs import Task, decode
from ....schemas.wire.messages import Body
from .rules import Receiver, WebhookRules, next_pause

if TYPE_CHECKING:
    import aiohttp

_ANSWER_SECONDS = 15.0
# Of one tenant to one receiver, in each gateway. The others go back to the queue, where they are in nobody's way.
_MOST_CALLS, _LONGEST_TURN_SECONDS = 64, 300.0
_GONE = 410


class WebhookSender:
    def __init__(self, rules: WebhookRules, jobs: Jobs) -> None:
        if rules.is_on and not importlib.util.find_spec("aiohttp"):
            raise StartError("--webhook-hosts needs the package aiohttp: pip install 'inferfleet[webhooks]'")
        self._rules, self._jobs, self._throttle = rules, jobs, Throttle()
        self._calls = Counter[tuple[str, str, int]]()
        self._session: aiohttp.ClientSession | None = None

    async def deliver(self, task: Task) -> float | None:
        """Makes one try. Returns the seconds until the next, or None if there is to be none."""
        if (content := await self._content_of(task)) is None:
            return None
        url, ((kind, record),) = content.pop("url"), content.items()
        try:
            # The operator may have taken the host off the list since the job was accepted.
            receiver = self._rules.receiver_of(url)
        except InferenceError as error:
            return self._after_failure(task, record["id"], error.message)
        share = (task.tenant, receiver.host, receiver.port)
        if self._calls[share] >= _MOST_CALLS:
            return 0.1 + random.uniform(0, min(abs(time.time() - task.created_at) + 1, _LONGEST_TURN_SECONDS))
        ended_at = datetime.fromtimestamp(record.get("finished_at") or task.created_at, UTC)
        event = {"type": f"{kind}.{record['status']}", "timestamp": ended_at, "data": record}
        body = orjson.dumps(event, option=orjson.OPT_UTC_Z)
        headers = self._rules.signed_headers(task.tenant, f"msg_{record['id']}", body, time.time())
        self._calls[share] += 1
        try:
            status, asked = await self._post(receiver, headers, body)
        finally:
            self._calls[share] -= 1
        if isinstance(status, int) and (200 <= status < 300 or status == _GONE):
            return None
        return self._after_failure(task, record["id"], f"{receiver.host}:{receiver.port} gave {status}", asked)

    async def _content_of(self, task: Task) -> Body | None:
        """The URL and the record, from the task or else from the store. None if that no longer has them."""
        if "url" in (content := orjson.loads(task.data)):
            return content
        ((kind, name),) = content.items()
        if kind == BATCH and (document := await self._jobs.documents.get(task.tenant, BATCH, name)):
            batch = decode(document.data, BatchRecord)
            return {"url": batch.webhook, kind: batch.describe()}
        if kind != BATCH and (job := await self._jobs.find(task.tenant, name)):
            await self._jobs.read_state(job)
            if job.status.has_ended:
                return {"url": job.request.webhook, kind: job.describe()}
        if self._throttle.allows((task.tenant, True)):
            log.warning("a webhook has been given up", id=name, reason=f"its {kind} has been deleted, or is too old")
        return None

    async def _post(self, receiver: Receiver, headers: dict[str, str], body: bytes) -> tuple[int | str, float]:
        """Returns the status or the kind of error, and the seconds that the receiver asks to wait."""
        import aiohttp  # A gateway that calls no webhook saves the memory.
        import yarl

        # It takes no proxy from the environment, and keeps no cookie, which would pass from tenant to tenant.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"content-type": "application/json", "user-agent": "inferfleet"},
            timeout=aiohttp.ClientTimeout(_ANSWER_SECONDS),
            trust_env=False,
            auto_decompress=False,
        )
        try:
            url = yarl.URL(receiver.url, encoded=True)
            async with self._session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                asked = response.headers.get("retry-after", "")
                return response.status, float(asked) if asked.isascii() and asked.isdecimal() else 0.0
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # Its message may quote the URL, which may hold a token.
            return type(error).__name__, 0.0

    def _after_failure(self, task: Task, of: str, reason: str, asked: float = 0.0) -> float | None:
        pause = next_pause(time.time() - task.created_at, asked, random.random())
        if self._throttle.allows((task.tenant, pause is None)):
            log.warning("a webhook failed" if pause else "a webhook has been given up", id=of, reason=reason)
        return pause

    async def close(self) -> None:
        if self._session:
            await self._session.close()
