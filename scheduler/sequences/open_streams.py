"""The streams that have outlived their steps. It does no I/O.

A decoupled model may keep a step's sender for the rest of the sequence. The step is then applied and out of the queue,
so its instance tells the router of the stream, which the router ends if the instance dies or the caller leaves. Redis
keeps a copy for the next router.
"""

import json
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from ...runtime.queue.callers import Caller
from ...runtime.queue.envelope import Envelope

FORMAT = 1


class OpenStream(NamedTuple):
    owner: str
    envelope: Envelope
    is_grouped: bool


class OpenStreams:
    def __init__(self) -> None:
        # What Redis has yet to be told, oldest first: a reply subject with its record, which is empty once it closes.
        self.changes: list[tuple[str, str]] = []
        self._by_reply: dict[str, OpenStream] = {}

    def restore(self, reply: str, record: str) -> None:
        """Takes a stream that an earlier router has stored."""
        version, owner, request_id, is_json, is_grouped = json.loads(record)
        if version == FORMAT and (reply, "") not in self.changes:
            self._by_reply.setdefault(reply, OpenStream(owner, Envelope(reply, request_id, is_json), is_grouped))

    def hear(self, report: dict[str, Any]) -> list[OpenStream]:
        """Takes an instance's report. Returns the streams that have ended there with no word to their callers."""
        owner, opened = report.get("owner", ""), report.get("opened", ())
        for reply, request_id, is_json, is_grouped in opened:
            self._by_reply[reply] = OpenStream(owner, Envelope(reply, request_id, is_json), is_grouped)
            self.changes.append((reply, json.dumps([FORMAT, owner, request_id, is_json, is_grouped])))
        for reply in report.get("closed", ()):
            self._by_reply.pop(reply, None)
            self.changes.append((reply, ""))
        if not report.get("are_all"):
            return []
        missing = self._by_reply.keys() - {reply for reply, *_ in opened}
        return self._take([reply for reply in missing if self._by_reply[reply].owner == owner])

    def get(self, reply: str) -> OpenStream | None:
        return self._by_reply.get(reply)

    def callers(self) -> Iterator[Caller]:
        return (Caller(reply, stream.is_grouped) for reply, stream in self._by_reply.items())

    def take_without_owner(self, live_owners: Container[str]) -> list[OpenStream]:
        return self._take([reply for reply, stream in self._by_reply.items() if stream.owner not in live_owners])

    def _take(self, replies: list[str]) -> list[OpenStream]:
        self.changes += [(reply, "") for reply in replies]
        return [self._by_reply.pop(reply) for reply in replies]
