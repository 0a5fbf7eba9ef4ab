"""A router's answers to `inferfleet sequences`."""

from typing import Any

import msgpack

from ...runtime.nats.wire import Message
from ...runtime.redis.sequence_table import RedisAway
from ...runtime.role import Role
from ...schemas.config.sequences import split_key
from ...schemas.wire.messages import pack
from .version_router import VersionRouter


async def answer_inquiry(role: Role, version_routers: dict[int, VersionRouter], message: Message) -> None:
    bus = role.bus
    if not bus.may_answer(message.reply):
        return
    inquiry = msgpack.unpackb(message.data)
    router = version_routers.get(inquiry["version"])
    try:
        if router is None:
            answer = {"error": f"version {inquiry['version']} is not served"}
        elif "end" in inquiry:
            answer = {"was_live": await router.stop_sequence(inquiry["end"])}
        else:
            members = role.catalog.view.members.values()
            names = {report.address.encode(): report.name for member in members for report in member.instances}
            answer = await _page(router, inquiry["cursor"], names)
    except RedisAway as error:
        answer = {"error": f"Redis is unavailable: {error}"}
    bus.send(message.reply, pack(answer))


async def _page(router: VersionRouter, cursor: int, names: dict[bytes, str]) -> dict[str, Any]:
    cursor, seconds_left = await router.table.page(cursor)
    records = await router.table.read(list(seconds_left), "owner", "slot", "steps")
    sequences = []
    for (key, left), (owner, slot, steps) in zip(seconds_left.items(), records, strict=True):
        queued, (tenant, sequence_id) = len(router.queues.queue(key)), split_key(key)
        sequences.append(
            {
                "id": sequence_id,
                "tenant": tenant,
                "state": "waiting" if owner is None else "running" if queued else "idle",
                "instance": owner and names.get(owner),
                "slot": slot and int(slot),
                "steps": int(steps or 0),
                "queued": queued,
                "expires_in": None if queued else round(max(left, 0), 3),
            }
        )
    return {"cursor": cursor, "sequences": sequences}
