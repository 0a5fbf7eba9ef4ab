"""The command line. Each flag also has a variable: `--http-port` is INFERFLEET_HTTP_PORT."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..runtime.settings import Settings
from ..schemas.messages import DEFAULT_TIMEOUT_SECONDS
from ..schemas.names import Names, is_reply_subject

DRAIN_SECONDS = 30.0
_DEFAULTS = Settings()


def variable_for(flag: str) -> str:
    return "INFERFLEET_" + flag.lstrip("-").replace("-", "_").upper()


def _checked(convert: Callable[[str], Any], is_valid: Callable[[Any], Any], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if is_valid(value := convert(text)):
                return value
        except (ValueError, KeyError):
            pass
        shown = re.sub(r"[^/,]*@", "", text)
        raise argparse.ArgumentTypeError(f"{shown!r} is not {wanted}")

    return parse


def _one_of(*choices: str) -> Callable[[str], str]:
    return _checked(str.lower, choices.__contains__, f"one of {', '.join(choices)}")


def _are_urls(text: str, *schemes: str) -> bool:
    urls = [urlsplit(url) for url in text.split(",")]
    return all(url.scheme in schemes and (url.hostname or url.path) and url.port != 0 for url in urls)


_TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_boolean = _checked(lambda text: _TRUTH[text.lower()], lambda _: True, "true or false")
_port = _checked(int, lambda port: 0 < port < 65536, "a port from 1 to 65535")
_port_or_off = _checked(int, lambda port: 0 <= port < 65536, "a port from 1 to 65535, or 0 for none")
_count = _checked(int, lambda count: count > 0, "a whole number above 0")
_count_or_none = _checked(int, lambda count: count >= 0, "a whole number from 0")
_version = _checked(int, lambda version: 0 <= version < 10**18, "a version number")
_replicas = _checked(int, lambda count: 1 <= count <= 5, "a number from 1 to 5")
_seconds = _checked(float, lambda seconds: 0 < seconds < 1e9, "a number of seconds above 0")
_namespace = _checked(str, Names, "1 to 32 letters, digits, '-' and '_'")
_nats_url = _checked(str, lambda text: _are_urls(text, "nats", "tls"), "a URL such as nats://127.0.0.1:4222")
_redis_url = _checked(
    str, lambda text: _are_urls(text, "redis", "rediss", "unix"), "a URL such as redis://127.0.0.1:6379"
)
_reply_prefix = _checked(
    str,
    lambda text: text.endswith(".") and not text.startswith("$") and is_reply_subject(text + "x", ""),
    "the start of a subject, with its last dot, such as _INBOX.",
)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _path(text: str) -> Path:
    return Path(text).expanduser()


class _Collect(argparse.Action):
    """Unlike `append`, it replaces the default."""

    def __call__(self, _: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        given = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [values] if given is self.default else [*given, values])


class _Command:
    def __init__(self, commands: Any, name: str, summary: str) -> None:
        self._parser: argparse.ArgumentParser = commands.add_parser(
            name, help=summary, description=summary, epilog=__doc__.partition(". ")[2] if __doc__ else None
        )

    def flag(self, flag: str, parse: Callable[[str], Any], default: Any, metavar: str, meaning: str) -> None:
        """A default of `...` makes the flag required."""
        from_environment = os.environ.get(variable_for(flag)) or None

        def parse_naming_source(text: str) -> Any:
            try:
                return parse(text)
            except argparse.ArgumentTypeError as error:
                source = f" (from {variable_for(flag)})" if text is from_environment else ""
                raise argparse.ArgumentTypeError(f"{error}{source}") from None

        shown = str(default).lower() if parse is _boolean else default
        self._parser.add_argument(
            flag,
            type=parse_naming_source,
            default=from_environment or default,
            required=default is ... and from_environment is None,
            metavar=metavar,
            help=meaning if default in (..., None, []) else f"{meaning} (default: {shown})",
            **({"nargs": "?", "const": True} if parse is _boolean else {}),
        )

    def repeatable(self, flag: str, default: Any, metavar: str, meaning: str) -> None:
        """Its variable holds one value, or several with a line break between them."""
        from_environment = [line for line in os.environ.get(variable_for(flag), "").split("\n") if line]
        self._parser.add_argument(
            flag,
            action=_Collect,
            default=from_environment or default,
            required=default is ... and not from_environment,
            metavar=metavar,
            help=f"{meaning}; may be given several times",
        )

    def argument(self, name: str, meaning: str, **details: Any) -> None:
        self._parser.add_argument(name, help=meaning, **details)

    def repository(self) -> None:
        self.repeatable("--model-repository", ..., "DIR", "a folder or s3:// URL of models in Triton's layout")
        self.flag("--repository-cache", _path, None, "DIR", "where copies of models are kept")

    def fleet_address(self) -> None:
        self.nats()
        self.subjects()

    def nats(self) -> None:
        self.flag("--nats-url", _nats_url, _DEFAULTS.nats_url, "URL", "NATS; separate a cluster's servers by commas")

    def brokers(self) -> None:
        self.nats()
        self.flag("--redis-url", _redis_url, _DEFAULTS.redis_url, "URL", "Redis, for sequences and cached responses")

    def subjects(self) -> None:
        self.flag("--namespace", _namespace, _DEFAULTS.namespace, "NAME", "the first token of every subject")
        self.flag("--reply-prefix", _reply_prefix, _DEFAULTS.reply_prefix, "PREFIX", "answers go only under this")

    def gateway(self) -> None:
        self.flag("--http-port", _port, 8000, "PORT", "the port for KServe v2 over HTTP")
        self.flag("--grpc-port", _port_or_off, 8001, "PORT", "the port for KServe v2 over gRPC; 0 for none")
        meaning = "let callers on this host pass tensors in system shared memory"
        self.flag("--allow-client-shm", _boolean, False, "BOOL", meaning)
        self.flag("--strict-readiness", _boolean, False, "BOOL", "be ready only while every model is")

    def worker(self) -> None:
        self.flag("--models", _names, [], "A,B", "run only these models")
        self.flag("--hang-timeout", _seconds, 600.0, "SECONDS", "kill an instance whose batch takes longer")
        meaning = "the most that Redis holds for response_cache; 0 turns it off"
        self.flag("--cache-bytes", _count_or_none, _DEFAULTS.cache_bytes, "BYTES", meaning)
        self.flag("--max-instances", _count, None, "N", "scale each model by its load, up to this many instances")
        self.flag("--min-instances", _count_or_none, 0, "N", "the fewest instances when scaling; 0 loads on demand")
        self.flag("--scale-down-delay", _seconds, 60.0, "SECONDS", "keep an instance this long after it was needed")

    def scheduler(self) -> None:
        self.flag("--model-control-mode", _one_of("none", "poll", "explicit"), "none", "MODE", "none, poll or explicit")
        self.repeatable("--load-model", [], "NAME", "in explicit mode, a model to load at the start; * for all")
        self.flag("--repository-poll-secs", _seconds, 15.0, "SECONDS", "in poll mode, the time between two looks")
        meaning = "the deadline of a request that sets none"
        self.flag("--default-timeout", _seconds, DEFAULT_TIMEOUT_SECONDS, "SECONDS", meaning)
        self.flag("--max-queue-bytes", _count, 256 << 20, "BYTES", "the most that one model's queue holds")

    def draining(self) -> None:
        self.flag("--drain-timeout", _seconds, DRAIN_SECONDS, "SECONDS", "how long started work may take at a stop")

    def common(self, metrics_port: int) -> None:
        self.flag("--host", str, _DEFAULTS.host, "ADDRESS", "the address that HTTP and metrics listen on")
        self.flag("--metrics-port", _port_or_off, metrics_port, "PORT", "serves the whole fleet's metrics; 0 for none")
        self.subjects()
        self.flag("--max-request-bytes", _count, _DEFAULTS.max_request_bytes, "BYTES", "the largest request")
        meaning = "the most that a gateway holds of requests, or an instance of unfetched answers"
        self.flag("--max-buffered-bytes", _count, _DEFAULTS.max_buffered_bytes, "BYTES", meaning)
        meaning = "give up on a caller who stops reading"
        self.flag("--stall-timeout", _seconds, _DEFAULTS.stall_timeout, "SECONDS", meaning)
        self.flag("--shared-memory", _boolean, True, "BOOL", "pass large tensors within a host through memory")
        self.flag(
            "--log-level", _one_of("debug", "info", "warning", "error"), "info", "LEVEL", "debug logs each request"
        )
        self.flag(
            "--log-format", _one_of("auto", "text", "json"), "auto", "FORMAT", "auto is text on a terminal, else json"
        )


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # Slow to import, and every role starts through this module.

        print(f"inferfleet {version('inferfleet')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="inferfleet", description="Serve a Triton model repository through NATS queues."
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    up = _Command(commands, "up", "Run a whole fleet, brokers included, on this machine.")
    up.repository()
    up.gateway()
    up.flag("--nats-port", _port, 4222, "PORT", "the port for producers on NATS")
    up.flag("--nats-host", str, _DEFAULTS.host, "ADDRESS", "the address that NATS listens on; it asks for no password")
    up.flag("--data-dir", _path, None, "DIR", "keep queues on disk here, instead of in memory")
    up.worker()
    up.scheduler()
    up.draining()
    up.common(metrics_port=8002)

    gateway = _Command(commands, "gateway", "Serve HTTP callers and NATS calls from the fleet's queues.")
    gateway.brokers()
    gateway.gateway()
    gateway.draining()
    gateway.common(metrics_port=0)

    worker = _Command(commands, "worker", "Run model instances that pull from the fleet's queues.")
    worker.repository()
    worker.brokers()
    worker.worker()
    worker.flag("--cpu-fallback", _boolean, False, "BOOL", "run KIND_GPU models on the CPU where there is no GPU")
    worker.draining()
    worker.common(metrics_port=0)

    scheduler = _Command(
        commands, "scheduler", "Announce the repository, create its queues, expire requests and route sequences."
    )
    scheduler.repository()
    scheduler.brokers()
    scheduler.flag("--queue-storage", _one_of("file", "memory"), "file", "KIND", "file or memory")
    scheduler.flag("--queue-replicas", _replicas, 1, "N", "copies of each queue in a NATS cluster")
    scheduler.scheduler()
    scheduler.common(metrics_port=8002)

    check = _Command(commands, "check", "Say what is honoured, ignored or unsupported; needs no weights or brokers.")
    check.argument("paths", "a repository, a model's folder or a configuration file", nargs="+", metavar="PATH")
    check.argument("--json", "print one JSON object", action="store_true")

    sequences = _Command(commands, "sequences", "List a model's live sequences, or end one.")
    sequences.argument("model", "a model with sequence_batching", metavar="MODEL")
    sequences.flag(
        "--model-version",
        _version,
        None,
        "N",
        "the model's version; without it, all are listed and the newest match is ended",
    )
    sequences.flag("--end", str, None, "ID", "end this sequence; digits mean an integer id first, then a string")
    sequences.flag("--json", _boolean, False, "BOOL", "print a JSON list")
    sequences.fleet_address()

    letters = _Command(commands, "dead-letters", "List the requests that killed their instances, or send them again.")
    letters.argument("action", "list by default", nargs="?", choices=("list", "replay"), default="list")
    letters.argument("numbers", "the letters to replay; all by default", nargs="*", type=int, metavar="NUMBER")
    letters.flag("--model", str, None, "NAME", "only this model's")
    letters.flag("--json", _boolean, False, "BOOL", "print a JSON list")
    letters.fleet_address()
    return parser
