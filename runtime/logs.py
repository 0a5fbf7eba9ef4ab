"""Logs go to standard error: readable on a terminal, one JSON object a line otherwise."""

import contextlib
import logging
import sys
import time
from collections.abc import Hashable
from typing import Any, TextIO, cast

import structlog

from .settings import Settings

log: Any = structlog.get_logger()
# It changes while the process runs. A busy path looks here before it builds a line.
shown_levels: set[str] = set()

_LEVELS = ("debug", "info", "warning", "error")
_clock_time = structlog.processors.TimeStamper("%H:%M:%S", utc=False)
_date_and_time = structlog.processors.TimeStamper("iso")
_text_stamper = _clock_time


def levels_from(lowest: str) -> set[str]:
    return set(_LEVELS[_LEVELS.index(lowest) :])


def show(levels: set[str], *, with_dates: bool = False) -> None:
    """Sets which levels are logged, and how. JSON lines always have dates."""
    global _text_stamper
    _text_stamper = _date_and_time if with_dates else _clock_time
    shown_levels.update(levels)
    shown_levels.intersection_update(levels)


def _drop_hidden(_logger: Any, _method: str, event: Any) -> Any:
    if event["level"] in _LEVELS and event["level"] not in shown_levels:
        raise structlog.DropEvent
    return event


def configure_logs(settings: Settings, **context: Any) -> None:
    def add_context(_logger: Any, _method: str, event: Any) -> Any:
        return {**context, **event}

    show(levels_from(settings.log_level))
    terminal = sys.stderr.isatty()
    processors: list[Any] = [add_context, structlog.processors.add_log_level, _drop_hidden]
    if settings.log_format == "text" or (settings.log_format == "auto" and terminal):
        console = structlog.dev.ConsoleRenderer(
            colors=terminal, repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
        )
        processors += [lambda *entry: _text_stamper(*entry), console]
    else:
        processors += [
            _date_and_time,
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger("debug"),
        logger_factory=structlog.WriteLoggerFactory(cast(TextIO, _Forgiving(sys.stderr))),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_Forward()], level=logging.WARNING, force=True)


class _Forgiving:
    """Drops the lines that a stream cannot take, as on a full disk, where raising would end the process."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            self._stream.write(line)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()


class _Forward(logging.Handler):
    """Puts libraries' records, asyncio's among them, into the same format."""

    def emit(self, record: logging.LogRecord) -> None:
        level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
        details = {"exc_info": record.exc_info} if record.exc_info else {}
        log.log(level, record.getMessage(), logger=record.name, **details)


class Throttle:
    """Lets one event of each kind through per period, so that bad traffic cannot flood the log."""

    def __init__(self, seconds: float = 10.0) -> None:
        self._seconds = seconds
        self._last: dict[Hashable, float] = {}

    def allows(self, kind: Hashable) -> bool:
        now = time.monotonic()
        if now - self._last.get(kind, -self._seconds) < self._seconds:
            return False
        self._last[kind] = now
        return True
