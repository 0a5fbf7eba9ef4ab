"""Log settings that callers change while the fleet runs, under Triton's names.

What has been changed is one record in the catalog's stream. It overrides each process's own flags.
"""

from collections.abc import Mapping
from typing import Any

import msgpack

from ..schemas.errors import Code, InferenceError, invalid, quoted
from ..schemas.wire.messages import pack
from . import logs
from .nats import jetstream
from .nats.bus import BROKER_ERRORS, Bus, retry
from .process import spawn
from .settings import Settings

FORMAT = 1
_SWITCHES = {"log_info": "info", "log_warning": "warning", "log_error": "error"}
_changed: dict[str, Any] = {}


def current(settings: Settings) -> dict[str, Any]:
    levels = logs.levels_from(settings.log_level)
    switches = {name: level in levels for name, level in _SWITCHES.items()}
    return {"log_file": "", **switches, "log_verbose_level": int("debug" in levels), "log_format": "default"} | _changed


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Validates log settings. As in Triton, an unknown name and an empty value change nothing."""
    changes = {name: value for name, value in given.items() if value is not None}
    if "log_file" in changes:
        raise InferenceError(Code.UNIMPLEMENTED, "log file location can not be updated through network protocol")
    for name in _SWITCHES:
        if type(changes.get(name, True)) is not bool:
            raise invalid(f"expect boolean for '{name}', got {quoted(changes[name])}")
    if type(level := changes.get("log_verbose_level", 0)) is not int or not 0 <= level < 1 << 32:
        raise invalid(f"expect a whole number from 0 for 'log_verbose_level', got {quoted(level)}")
    if (log_format := changes.get("log_format", "default")) not in ("default", "ISO8601"):
        raise invalid(f"invalid argument for log_format, got: {quoted(log_format)}; use 'default' or 'ISO8601'")
    return {name: changes[name] for name in (*_SWITCHES, "log_verbose_level", "log_format") if name in changes}


async def change(bus: Bus, changes: Mapping[str, Any]) -> None:
    record = pack({"format": FORMAT, "settings": {**_changed, **changes}})
    await jetstream.store(bus, _subject(bus), record)
    _apply(bus.settings, record)


async def follow_log_settings(bus: Bus) -> None:
    """Applies the fleet's log settings, now and when they change. Each process calls it once it is connected."""
    heard = 0

    def hear(message: Any) -> None:
        nonlocal heard
        heard += 1
        _apply(bus.settings, message.data)

    async def load() -> None:
        heard_before = heard
        stored = await jetstream.read(bus, bus.names.catalog_stream, last_by_subj=_subject(bus))
        if heard == heard_before:
            _apply(bus.settings, stored.data if stored else None)

    def keep_trying() -> None:
        spawn(retry(load, "read the log settings"))

    await bus.subscribe(_subject(bus), hear)
    bus.on_reconnect.append(keep_trying)
    try:
        await load()
    except BROKER_ERRORS:
        keep_trying()


def _subject(bus: Bus) -> str:
    return bus.names.internal("catalog", "logging")


def _apply(settings: Settings, data: bytes | None) -> None:
    record = msgpack.unpackb(data) if data else {"format": FORMAT, "settings": {}}
    if record["format"] > FORMAT or record["settings"] == _changed:
        return
    _changed.clear()
    _changed.update(record["settings"])
    now = current(settings)
    levels = {level for name, level in {**_SWITCHES, "log_verbose_level": "debug"}.items() if now[name]}
    logs.show(levels, with_dates=now["log_format"] == "ISO8601")
