"""The flags of `inferfleet bench`. Every role builds them, so this imports nothing that does the work."""

from typing import Any

from .. import values

SUMMARY = "Put load on a model and report its latency; find the knee, or tune its batching."
KEY_VARIABLE = "INFERFLEET_API_KEY"


def add_flags(command: Any) -> None:
    command.argument("model", "the model's name", metavar="MODEL")
    command.flag("--model-version", values.version, None, "N", "its version; the newest by default")
    meaning = "http, grpc or nats; by default that of --url, or http"
    command.flag("--protocol", values.one_of("http", "grpc", "nats"), None, "NAME", meaning)
    command.flag("--url", str, None, "URL", "http://, https://, grpc:// or grpcs://; by default where `up` listens")
    command.flag("--http-body", values.one_of("binary", "json"), "binary", "FORM", "tensors as binary or json")
    add_access_flags(command)
    _inputs(command)
    _load(command)
    _tuning(command)
    command.argument("--json", "print one JSON object", action="store_true")


def add_gateway_flags(command: Any) -> None:
    """Credentials and TLS, which `cancel` takes too."""
    command.flag("--api-key-file", values.path, None, "FILE", f"holds the API key; or set {KEY_VARIABLE}")
    command.flag("--ca", values.path, None, "FILE", "trust this CA for a --url with TLS")
    command.flag("--client-cert", values.path, None, "FILE", "a certificate to show the server")
    command.flag("--client-key", values.path, None, "FILE", "its private key")


def add_access_flags(command: Any) -> None:
    """Those and the address of NATS, which `batch` takes too."""
    add_gateway_flags(command)
    command.fleet_address()
    meaning = "where answers arrive, for a NATS user with an inbox of its own"
    command.flag("--inbox", values.inbox_prefix, None, "PREFIX", meaning)


def _inputs(command: Any) -> None:
    command.flag("--input", values.path, None, "FILE", "KServe requests as JSON or JSON lines, or perf_analyzer's data")
    command.flag("--config", values.path, None, "FILE", "a config.pbtxt to use instead of asking the server")
    command.flag("--rows", values.count, 1, "N", "the batch dimension of each request")
    meaning = "each variable dimension, or words of text; a range such as 4-256 varies"
    command.flag("--length", values.span, "16", "N", meaning)
    command.repeatable("--shape", [], "NAME:A,B", "an input's shape, without the batch dimension")
    command.repeatable("--value", [], "NAME=VALUE", "fill an input with this")
    command.flag("--sequence-length", values.count, 20, "N", "steps in each sequence of a stateful model")
    command.flag("--max-tokens", values.count, 32, "N", "tokens in each answer of a language model")


def _load(command: Any) -> None:
    meaning = "callers that each wait for their answer; 1 by default, and a list is a sweep"
    command.flag("--concurrency", values.several(values.count), None, "N", meaning)
    meaning = "requests a second, at Poisson times; a list is a sweep"
    command.flag("--rate", values.several(values.rate), None, "N", meaning)
    command.argument("--sweep", "raise the load until the knee is passed", action="store_true")
    command.flag("--plot", values.path, None, "FILE", "where a sweep's SVG goes; by default MODEL-sweep.svg")
    meaning = "how long each load is measured; 10 by default, and 3 in a sweep or a tuning"
    command.flag("--seconds", values.seconds, None, "SECONDS", meaning)
    command.flag("--deadline", values.duration, None, "TIME", "goodput counts the answers within this, such as 50ms")
    command.flag("--timeout", values.duration, None, "TIME", "give up after this, and tell the server so")
    command.flag("--max-in-flight", values.count, 1024, "N", "the most requests under way at a rate, or in a sweep")
    command.flag("--seed", values.count_or_none, 0, "N", "for inputs and arrival times")


def _tuning(command: Any) -> None:
    command.argument("--tune", "find the model's best settings, on a copy in a fleet of its own", action="store_true")
    command.flag("--p99", values.duration, None, "TIME", "the latency that tuning must keep, such as 50ms")
    command.repeatable("--model-repository", [], "DIR", "a folder that holds the model to tune")
    command.repeatable("--load-model", [], "NAME", "a model that the tuned one calls")
    command.configuration()
    command.backends()
    meaning = "the values of max_batch_size to try"
    command.flag("--batch-sizes", values.several(values.count), "1,2,4,8,16,32,64", "A,B", meaning)
    meaning = "the delay windows to try; by default 0 and three fractions of --p99"
    command.flag("--windows", values.several(values.duration_or_zero), None, "A,B", meaning)
    command.flag("--instance-counts", values.several(values.count), "1,2,4", "A,B", "the instance counts to try")
