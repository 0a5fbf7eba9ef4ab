"""Turns tritonserver's flags into those of `up`. No value is ever repeated in a message, since some are secrets."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...runtime.process import StartError
from ...scheduler.repository.choices import check_setting
from .. import values

_TRACING = "trace-file trace-level trace-rate trace-count trace-log-frequency"
_NO_EFFECT_BECAUSE = {
    "traces go only to an OpenTelemetry collector; use --otlp-endpoint": _TRACING,
    "a name means the same model in every repository": "model-namespacing",
    "each instance loads in a process of its own": "model-load-thread-count model-load-retry-count",
    "checksum is built in, and a model that names another agent is refused": "repoagent-directory",
    "the cache is in the fleet's Redis": "cache-directory",
    "instances are not bound to cores or NUMA nodes": "host-policy",
    "each backend manages its own memory": "pinned-memory-pool-byte-size cuda-memory-pool-byte-size "
    "cuda-virtual-address-size buffer-manager-thread-count model-load-gpu-limit enable-peer-access",
    "CUDA_VISIBLE_DEVICES chooses the GPUs": "min-supported-compute-capability",
    "logs go to standard error": "log-file",
    "the set of metrics is fixed": "allow-gpu-metrics allow-cpu-metrics metrics-interval-ms metrics-config",
    "each gateway needs ports of its own": "reuse-http-port reuse-grpc-port",
    "a gateway has one event loop; run more gateways": "http-thread-count grpc-infer-thread-count "
    "grpc-infer-allocation-pool-size grpc-max-response-pool-size",
    "gRPC's connection settings are fixed": "grpc-infer-response-compression-level grpc-keepalive-time "
    "grpc-keepalive-timeout grpc-keepalive-permit-without-calls grpc-http2-max-pings-without-data "
    "grpc-http2-min-recv-ping-interval-without-data grpc-http2-max-ping-strikes grpc-max-connection-age "
    "grpc-max-connection-age-grace",
    "there is no SageMaker endpoint": "allow-sagemaker sagemaker-port sagemaker-safe-port-range sagemaker-thread-count",
    "there is no Vertex AI endpoint": "allow-vertex-ai vertex-ai-port vertex-ai-thread-count vertex-ai-default-model",
}
_NO_EFFECT = {f"--{name}": why for why, names in _NO_EFFECT_BECAUSE.items() for name in names.split()}
_TAKES_NO_VALUE = "--disable-auto-complete-config"
_RENAMED = {"--model-store": "--model-repository", "--http-max-input-size": "--max-request-bytes"}
_ADDRESSES = ("--http-address", "--grpc-address", "--metrics-address")
_RESTRICTIONS = ("--http-restricted-api", "--grpc-restricted-protocol")
_TLS = ("--grpc-use-ssl", "--grpc-use-ssl-mutual")
_TLS_FILES = {
    "--grpc-server-cert": "--tls-cert",
    "--grpc-server-key": "--tls-key",
    "--grpc-root-cert": "--tls-client-ca",
}
_LISTENERS = ("--allow-http", "--allow-grpc", "--allow-metrics")
_LEVELS = ("--log-verbose", "--log-info", "--log-warning", "--log-error")
_CACHES = ("--cache-config", "--response-cache-byte-size")
_LOG_FORMATS = {"default": "text", "iso8601": "json"}
# These are also flags of `up`.
_READ = {"--host", "--log-format", "--backend-config"}
_READ |= {*_NO_EFFECT, *_RENAMED, *_ADDRESSES, *_RESTRICTIONS, *_TLS, *_TLS_FILES, *_LISTENERS, *_LEVELS}
_READ |= {*_CACHES, _TAKES_NO_VALUE, "--exit-timeout-secs", "--trace-config", "--strict-model-config"}
_SHORTEST_DRAIN_SECONDS = 0.001


class Translation(NamedTuple):
    arguments: list[str]
    warnings: list[str]


def translate(arguments: list[str]) -> Translation:
    """Translates the flags.

    Raises StartError for one that `up` cannot honour, if it could change an answer or access.
    """
    result, given, tracing = Translation([], []), dict[str, str](), dict[str, str]()
    for flag, value in _split(arguments):
        if value is None:
            result.arguments.append(flag)
        elif flag == "--trace-config":
            name, _, tracing[name] = value.partition("=")
        else:
            given[flag] = value
            _translate_one(flag, value, result)
    _refuse_protection(given)
    off = [name for name in ("grpc", "metrics") if not _is_on(given, f"--allow-{name}", True)]
    # Of two values the later counts. So --log-level wins over Triton's levels, and "off" over a port.
    flags = [*_log_level(given, result.warnings), *_host(given, off), *_tls(given, result.warnings), *result.arguments]
    flags[:0] = _traces(tracing, result.warnings)
    return Translation([*flags, *(f"--{name}-port=0" for name in off)], list(dict.fromkeys(result.warnings)))


def _split(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
    """Yields each flag that is read here with its value, and any other argument with None."""
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        flag, equals, value = argument.partition("=")
        if flag not in _READ:
            yield argument, None
        elif equals or flag == _TAKES_NO_VALUE:
            yield flag, value
        elif rest and not rest[0].startswith("--"):
            yield flag, rest.pop(0)
        else:
            raise StartError(f"{flag} needs a value")


def _parse(flag: str, parse: Callable[[str], Any], text: str) -> Any:
    try:
        return parse(text)
    except argparse.ArgumentTypeError as error:
        raise StartError(f"{flag}: {error}") from None


def _is_on(given: dict[str, str], flag: str, default: bool) -> bool:
    return _parse(flag, values.boolean, given[flag]) if flag in given else default


def _translate_one(flag: str, value: str, result: Translation) -> None:
    if flag in _NO_EFFECT:
        result.warnings.append(f"{flag} has no effect: {_NO_EFFECT[flag]}")
    elif flag == "--backend-config":
        warning = check_setting(value)
        (result.warnings if warning else result.arguments).append(warning or f"{flag}={value}")
    elif flag == _TAKES_NO_VALUE or (flag == "--strict-model-config" and _parse(flag, values.boolean, value)):
        # This is how Triton tells its own backends.
        result.arguments.append("--backend-config=auto-complete-config=false")
    elif flag in _RENAMED:
        result.arguments.append(f"{_RENAMED[flag]}={value}")
    elif flag == "--log-format":
        result.arguments.append(f"{flag}={_LOG_FORMATS.get(value.lower(), value)}")
    elif flag == "--exit-timeout-secs":
        seconds = _parse(flag, values.count_or_none, value)
        result.arguments.append(f"--drain-timeout={seconds or _SHORTEST_DRAIN_SECONDS}")
    elif flag == "--cache-config" and not value.startswith("local,size="):
        result.warnings.append(f"{flag} has no effect, except for local,size=BYTES: {_NO_EFFECT['--cache-directory']}")
    elif flag in _CACHES:
        size = _parse(flag, values.count_or_none, value.removeprefix("local,size="))
        result.arguments.append(f"--cache-bytes={size}")


def _refuse_protection(given: dict[str, str]) -> None:
    for flag in _RESTRICTIONS:
        if flag in given:
            raise StartError(f"{flag}: keys go in the Authorization header and have one of two rights; use --api-keys")
    if not _is_on(given, "--allow-http", True):
        raise StartError("--allow-http: HTTP cannot be turned off. Leave the flag out, and do not publish its port")


def _tls(given: dict[str, str], warnings: list[str]) -> list[str]:
    asked = [flag for flag in _TLS if _is_on(given, flag, False)]
    if not asked:
        warnings.extend(f"{flag} has no effect without --grpc-use-ssl=true" for flag in _TLS_FILES if flag in given)
        return []
    needed = list(_TLS_FILES)[: 3 if "--grpc-use-ssl-mutual" in asked else 2]
    if missing := [flag for flag in needed if flag not in given]:
        raise StartError(f"{asked[-1]} needs {' and '.join(missing)}")
    warnings.append(f"{asked[-1]} applies to HTTP too, so its callers need https://")
    return [f"{_TLS_FILES[flag]}={given[flag]}" for flag in needed]


def _traces(given: dict[str, str], warnings: list[str]) -> list[str]:
    """Translates the settings of --trace-config. Those that are missing have Triton's defaults."""
    if given.get("level", "OFF").upper() == "OFF":
        warnings += ["--trace-config has no effect without level=TIMESTAMPS"] if given.keys() - {"level"} else []
        return []
    if given.get("mode") != "opentelemetry":
        warnings.append("--trace-config has no effect without mode=opentelemetry: traces are not written to files")
        return []
    if given.keys() - {"mode", "level", "rate", "opentelemetry,url"} or given["level"].upper() != "TIMESTAMPS":
        warnings.append("of --trace-config, only mode, level=TIMESTAMPS, rate and opentelemetry,url have an effect")
    rate = _parse("--trace-config rate", values.count_or_none, given.get("rate", "1000"))
    url = given.get("opentelemetry,url", "localhost:4318/v1/traces")
    return [f"--otlp-endpoint={url if '://' in url else 'http://' + url}", f"--trace-ratio={rate and 1 / rate}"]


def _host(given: dict[str, str], off: list[str]) -> list[str]:
    flags = [flag for flag in ("--host", *_ADDRESSES) if flag in given and flag[2:].partition("-")[0] not in off]
    hosts = {given[flag].strip("[]") for flag in flags}
    if len(hosts) > 1:
        raise StartError(f"{' and '.join(flags)} must agree: HTTP, gRPC and metrics listen on one address")
    return [f"--host={host}" for host in hosts]


def _log_level(given: dict[str, str], warnings: list[str]) -> list[str]:
    is_verbose = _parse("--log-verbose", values.count_or_none, given.get("--log-verbose", "0")) > 0
    off = [flag for flag in _LEVELS[1:] if not _is_on(given, flag, True)]
    level = "debug" if is_verbose else "info"
    for flag, shown, above in (("--log-info", "info", "warning"), ("--log-warning", "warning", "error")):
        if flag in off and level == shown:
            level = above
            off.remove(flag)
    warnings.extend(f"{flag}=false has no effect: the log has level {level}, and all above it" for flag in off)
    return [f"--log-level={level}"] if given.keys() & set(_LEVELS) else []
