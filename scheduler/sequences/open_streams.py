"""The streams that have outlived their steps. It does no I/O.

A decoupled model may keep a step's sender for the rest of the sequence. The step is then applied and out of the queue,
so its instance tells the router of the stream, which the router ends if the instance dies or the caller leaves.
"""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from ...runtime.queue.callers import Caller
from ...runtime.queue.envelope import Envelope


class OpenStream(NamedTuple):
    owner: str
    envelope: Envelope
    is_grouped: bool


class OpenStreams:
    def __init__(self) -> None:
        self._by_reply: dict[str, OpenStream] = {}

    def hear(self, report: dict[str, Any]) -> None:
        """Takes an instance's report of the streams that have opened and closed."""
        for reply, request_id, is_json, is_grouped in report.get("opened", ()):
            self._by_reply[reply] = OpenStream(report["owner"], Envelope(reply, request_id, is_json), is_grouped)
        for reply in report.get("closed", ()):
            self._by_reply.pop(reply, None)

    def callers(self) -> Iterator[Caller]:
        return (Caller(reply, stream.is_grouped) for reply, stream in self._by_reply.items())

    def take(self, reply: str) -> OpenStream | None:
        return self._by_reply.pop(reply, None)

    def take_without_owner(self, live_owners: Container[str]) -> list[OpenStream]:
        replies = [reply for reply, stream in self._by_reply.items() if stream.owner not in live_owners]
        return [self._by_reply.pop(reply) for reply in replies]
