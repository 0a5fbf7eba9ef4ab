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
    def log(message: str, level: int = _Level.INFO) -> None:
        log.log(_Level(level).value, text(message))

    @staticmethod
    def log_verbose(message: str) -> None:
        log.debug(text(message))

    @staticmethod
    def log_info(message: str) -> None:
        log.info(text(message))

    @staticmethod
    def log_warn(message: str) -> None:
        log.warning(text(message))

    @staticmethod
    def log_error(message: str) -> None:
        log.error(text(message))
