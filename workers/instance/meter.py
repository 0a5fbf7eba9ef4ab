"""Adds up what each tenant uses of an instance. It tells the fair-share scheduler as it goes, and its supervisor.

A batch's time is split among its requests by rows, whatever became of them. A text generator splits its own time.
"""

import asyncio
import time
from collections import defaultdict, deque
from math import inf

from msgspec.structs import astuple

from ...runtime.alarm import Alarm
from ...schemas.config.hub import PROMPT_TOKENS
from ...schemas.errors import InferenceError
from ...schemas.fleet.usage import TenantCounts
from ...schemas.wire.messages import pack
from ...schemas.wire.names import escape
from ...schemas.wire.tenants import account_of
from ..model.loaded import Model
from ..model.outcomes import Execution, Result
from .record import Record, by_tenant, tenant_of
from .table import Ending, RequestTable

_ANNOUNCE_SECONDS = 0.05
# A named tenant's statistics follow its answers closely. Each tenant in a report costs time, and so delays the next.
_LEAST_REPORT_SECONDS, _REPORT_SECONDS_A_TENANT, _MOST_REPORT_SECONDS = 0.05, 0.005, 1.0


class Meter:
    def __init__(self, model: Model, table: RequestTable) -> None:
        self._host, self._bus, launch = model.host, model.host.bus, model.host.launch
        self._subject, self._version = self._bus.names.internal("served", escape(launch.spec.name)), launch.version
        # As an embedding model or a reranker does.
        self._outputs_tokens = any(
            output["name"] == PROMPT_TOKENS and "INT" in output["data_type"] for output in model.config["output"]
        )
        # By tenant, since the last report to the supervisor.
        self._counts = defaultdict[str, TenantCounts](TenantCounts)
        self._next_report, self._may_report_at = Alarm(self._report), 0.0
        # By tenant: the seconds, and the requests that have left the queue, since the last announcement.
        self._news: dict[str, list[float]] = {}
        self._next_announcement, self._announced_at = Alarm(self._announce), 0.0
        self._last_batch_ended = -inf
        self._spent = deque[tuple[str, float, int, int]]()
        self._is_collecting, self._call_from_thread = False, asyncio.get_running_loop().call_soon_threadsafe
        table.on_finish.append(self._count_endings)

    def count_batch(self, batch: list[Record], executions: list[Execution], handed_over_at: float) -> None:
        """Splits a batch's time. `handed_over_at` is when the model was given it."""
        started, ended = executions[0].started, executions[-1].scattered
        if len(executions) > 1 or executions[0].ran_out:
            # The try that failed came before these, and took the model's time too.
            started = min(started, max(handed_over_at, self._last_batch_ended))
        self._last_batch_ended, seconds = ended, ended - started
        if len(tenants := set(map(tenant_of, batch))) == 1:
            self._charge(tenants.pop(), seconds)
        else:
            seconds /= sum([record.rows or 1 for record in batch])
            for record in batch:
                self._charge(record.request.tenant, seconds * (record.rows or 1))
        if self._outputs_tokens:
            self._count_prompt_tokens(batch, executions)

    def _count_prompt_tokens(self, batch: list[Record], executions: list[Execution]) -> None:
        outcomes = (outcome for execution in executions for outcome in execution.outcomes)
        for record, outcome in zip(batch, outcomes, strict=False):
            for tensor in outcome.outputs if isinstance(outcome, Result) else ():
                if tensor.name == PROMPT_TOKENS and "INT" in tensor.datatype:
                    tokens = min(max(0, int(sum(tensor.values()))), 1 << 31)
                    self.counts_of(record.request.tenant).prompt_tokens += tokens

    def count_answers(self, records: list[Record], started: float, stages_us: tuple[int, int, int]) -> None:
        """Counts one tenant's successes in one batch, for its statistics."""
        counts, number = self.counts_of(records[0].request.tenant), len(records)
        counts.computed += number
        counts.executions += 1
        counts.compute_input_us += stages_us[0] * number
        counts.compute_infer_us += stages_us[1] * number
        counts.compute_output_us += stages_us[2] * number
        for record in records:
            counts.rows += record.rows
            counts.queue_us += int((started - record.stored_at) * 1e6)

    def spend(self, tenant: str, seconds: float, prompt_tokens: int, completion_tokens: int) -> None:
        """Counts what a generation has used since it last said. For any thread."""
        self._spent.append((tenant, seconds, prompt_tokens, completion_tokens))
        if not self._is_collecting:
            self._is_collecting = True
            self._call_from_thread(self._collect)

    def _collect(self) -> None:
        self._is_collecting = False
        while self._spent:
            tenant, seconds, prompt_tokens, completion_tokens = self._spent.popleft()
            counts = self._charge(tenant, seconds)
            counts.prompt_tokens += prompt_tokens
            counts.completion_tokens += completion_tokens

    def _count_endings(self, records: list[Record], ending: Ending, error: InferenceError | None) -> None:
        if ending is Ending.HANDED_BACK or ending is Ending.HANDED_OVER:
            return
        if epoch := self._bus.epoch:
            # One from before an outage is not acknowledged, and counts where it ends again.
            records = [record for record in records if record.epoch == epoch or record.step]
        for tenant, own in by_tenant(records).items():
            counts = self._charge(tenant, 0.0, len(own))
            # One that is dropped with no error is counted by whoever answers it.
            if ending is Ending.ANSWERED or error:
                counts.requests += len(own)
                counts.failures += len(own) if error else 0

    def _charge(self, tenant: str, seconds: float, ended: int = 0) -> TenantCounts:
        if tenant and (seconds or ended):
            if (news := self._news.get(tenant) or self._news.get(tenant := account_of(tenant))) is None:
                if not self._news:
                    self._next_announcement.set(self._announced_at + _ANNOUNCE_SECONDS)
                news = self._news[tenant] = [0.0, 0]
            news[0] += seconds
            news[1] += ended
        counts = self.counts_of(tenant)
        counts.model_seconds += seconds
        return counts

    def counts_of(self, tenant: str) -> TenantCounts:
        """A tenant's counts, to be added to."""
        if (counts := self._counts.get(tenant)) is None:
            self._next_report.set(self._may_report_at if tenant else time.monotonic() + _MOST_REPORT_SECONDS)
            counts = self._counts[account_of(tenant)]
        return counts

    def _announce(self) -> None:
        self._next_announcement.clear()
        if self._news:
            self._bus.send(self._subject, pack([self._version, self._news]))
            self._news, self._announced_at = {}, time.monotonic()

    def _report(self) -> None:
        self._next_report.clear()
        if self._counts:
            pause = min(max(_LEAST_REPORT_SECONDS, _REPORT_SECONDS_A_TENANT * len(self._counts)), _MOST_REPORT_SECONDS)
            self._host.tell_supervisor({"usage": {tenant: astuple(own) for tenant, own in self._counts.items()}})
            self._counts.clear()
            self._may_report_at = time.monotonic() + pause

    def close(self) -> None:
        """Sends what has not been sent."""
        self._collect()
        self._announce()
        self._report()
