"""`inferfleet sequences`: asks a model's router, so it needs NATS alone."""

import argparse
import asyncio
import json
from typing import Any

import msgpack

from ..runtime.catalog_records import read_spec
from ..runtime.nats.bus import BROKER_ERRORS, Bus
from ..runtime.process import StartError
from ..schemas.config.sequences import has_sequences, key_of
from ..schemas.errors import quoted
from ..schemas.wire.messages import pack
from .tables import print_table


async def run(bus: Bus, options: argparse.Namespace) -> None:
    versions = await _versions(bus, options.model, options.model_version)
    try:
        if options.end is not None:
            await _end(bus, options.model, versions, options.end, options.tenant or "")
            return
        rows = [row for version in versions for row in await _list(bus, options.model, version)]
        rows = [row for row in rows if options.tenant in (None, row["tenant"])]
    except BROKER_ERRORS:
        raise StartError(f"no scheduler or worker answers for model {quoted(options.model)}") from None
    print(json.dumps(rows, indent=2)) if options.json else print_table(rows, "no live sequences")


async def _versions(bus: Bus, model: str, version: int | None) -> list[int]:
    spec = await read_spec(bus, model)
    if spec is None:
        raise StartError(f"the fleet has no model {quoted(model)}")
    if not has_sequences(spec.config):
        raise StartError(spec.error or f"model {quoted(model)} has no sequence_batching")
    return spec.versions[::-1] if version is None else [version]


async def _ask(bus: Bus, model: str, **inquiry: Any) -> dict[str, Any]:
    try:
        reply = await bus.request(bus.names.inquiries(model), pack(inquiry))
    except BROKER_ERRORS:
        # One router may be taking over from another.
        await asyncio.sleep(1)
        reply = await bus.request(bus.names.inquiries(model), pack(inquiry))
    answer = msgpack.unpackb(reply.data)
    if "error" in answer:
        raise StartError(answer["error"])
    return answer


async def _list(bus: Bus, model: str, version: int) -> list[dict[str, Any]]:
    rows, cursor = {}, None
    while cursor != 0:
        page = await _ask(bus, model, version=version, cursor=cursor or 0)
        rows |= {(row["tenant"], row["id"]): {"id": row["id"], "version": version, **row} for row in page["sequences"]}
        cursor = page["cursor"]
    return sorted(rows.values(), key=lambda row: (row["tenant"], isinstance(row["id"], str), row["id"]))


async def _end(bus: Bus, model: str, versions: list[int], text: str, tenant: str) -> None:
    text = text.encode(errors="replace").decode()
    is_number = text.isascii() and text.isdecimal() and len(text) <= 20 and not text.startswith("0")
    for sequence_id in [int(text), text] if is_number else [text]:
        for version in versions:
            if (await _ask(bus, model, version=version, end=key_of(sequence_id, tenant)))["was_live"]:
                print(f"ended sequence {quoted(sequence_id)} of version {version}")
                return
    whose = f"of tenant {quoted(tenant)}" if tenant else "without a tenant; --tenant names one"
    raise StartError(f"model {quoted(model)} has no live sequence {quoted(text)} {whose}")
