"""A model's way into the fleet's log."""

from ....runtime.logs import log


class Logger:
    VERBOSE, INFO, WARNING, ERROR = 10, 20, 30, 40

    @staticmethod
    def log(message: str, level: int = INFO) -> None:
        log.log(level, str(message))

    @staticmethod
    def log_verbose(message: str) -> None:
        log.debug(str(message))

    @staticmethod
    def log_info(message: str) -> None:
        log.info(str(message))

    @staticmethod
    def log_warn(message: str) -> None:
        log.warning(str(message))

    @staticmethod
    def log_error(message: str) -> None:
        log.error(str(message))
