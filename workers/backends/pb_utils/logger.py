"""A model's way into the fleet's log."""

import logging
from enum import IntEnum

from ....runtime.logs import log
from .text import text


class _Level(IntEnum):
    VERBOSE = logging.DEBUG
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR


class Logger:
    LogLevel = _Level
    VERBOSE, INFO, WARNING, ERROR = _Level

    @staticmethod
    def log(message: str, level: _Level = _Level.INFO) -> None:
        if not isinstance(level, _Level):
            raise TypeError(f"level must be Logger.INFO or another of its levels, not {level!r}")
        log.log(level.value, text(message, "message"))

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, _Level.VERBOSE)

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, _Level.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, _Level.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, _Level.ERROR)
