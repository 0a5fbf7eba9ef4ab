"""The command line. Each flag also has a variable: `--http-port` is INFERFLEET_HTTP_PORT."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from ..gateway.options import GatewayOptions
from ..runtime.settings import USUAL_BACKENDS, Settings
from ..schemas.wire.messages import DEFAULT_TIMEOUT_SECONDS
from . import values
from .batch import flags as batch_flags
from .bench import flags as bench_flags

DRAIN_SECONDS = 30.0
_DEFAULTS, _GATEWAY = Settings(), GatewayOptions()


def variable_for(flag: str) -> str:
    return "INFERFLEET_" + flag.lstrip("-").replace("-", "_").upper()


class _Collect(argparse.Action):
    """Collects a repeated flag's values. Unlike `append`, it replaces the default."""

    def __call__(self, _: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        given = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [value] if given is self.default else [*given, value])


class _Command:
    def __init__(self, commands: Any, name: str, summary: str) -> None:
        self._parser: argparse.ArgumentParser = commands.add_parser(
            name, help=summary, description=summary, epilog=__doc__.partition(". ")[2] if __doc__ else None
        )

    def flag(self, flag: str, parse: Callable[[str], Any], default: Any, metavar: str, meaning: str) -> None:
        """Adds a flag and its variable. A default of `...` makes it required."""
        from_environment = os.environ.get(variable_for(flag)) or None

        def parse_naming_source(text: str) -> Any:
            try:
                return parse(text)
            except argparse.ArgumentTypeError as error:
                source = f" (from {variable_for(flag)})" if text is from_environment else ""
                raise argparse.ArgumentTypeError(f"{error}{source}") from None

        shown = str(default).lower() if parse is values.boolean else default
        self._parser.add_argument(
            flag,
            type=parse_naming_source,
            default=from_environment or default,
            required=default is ... and from_environment is None,
            metavar=metavar,
            help=meaning if default in (..., None, [], "") else f"{meaning} (default: {shown})",
            **({"nargs": "?", "const": True} if parse is values.boolean else {}),
        )

    def repeatable(self, flag: str, default: Any, metavar: str, meaning: str) -> None:
        """Adds a flag that may be repeated. Its variable holds one value, or several on separate lines."""
        from_environment = [line for line in os.environ.get(variable_for(flag), "").split("\n") if line]
        self._parser.add_argument(
            flag,
            action=_Collect,
            default=from_environment or default,
            required=default is ... and not from_environment,
            metavar=metavar,
            help=f"{meaning}; may be given several times",
        )

    def secret(self, name: str, meaning: str) -> None:
        """Adds a secret, as a variable and a flag for a file. A flag with the value would show in a process list."""
        self.flag(f"{name}-file", str, "", "FILE", f"holds {meaning}; or set {variable_for(name)}")
        self._parser.set_defaults(**{name[2:].replace("-", "_"): os.environ.get(variable_for(name), "")})

    def argument(self, name: str, meaning: str, **details: Any) -> None:
        self._parser.add_argument(name, help=meaning, **details)

    def repository(self) -> None:
        self.repeatable("--model-repository", [], "DIR", "a folder or s3:// URL of models in Triton's layout")
        self.repeatable("--model", [], "MODEL", "a Hugging Face NAME[@REVISION] or folder, or FILE.py:FUNCTION")
        self.flag("--repository-cache", values.path, None, "DIR", "where copies of models are kept")
        self.backends()

    def configuration(self) -> None:
        meaning = "serve configs/NAME.pbtxt in place of config.pbtxt, for each model that has it"
        self.flag("--model-config-name", str, "", "NAME", meaning)
        self.repeatable("--backend-config", [], "[BACKEND,]NAME=VALUE", "a setting for one backend, or for all")

    def backends(self) -> None:
        meaning = "where backends written in Python are, each as NAME/model.py"
        self.flag("--backend-directory", str, USUAL_BACKENDS, "DIR", meaning)

    def fleet_address(self) -> None:
        self.nats()
        self.subjects()

    def nats(self) -> None:
        self.flag(
            "--nats-url", values.nats_url, _DEFAULTS.nats_url, "URL", "NATS; separate a cluster's servers by commas"
        )
        self.nats_login()
        self.flag("--nats-nkey", str, "", "FILE", "a user's nkey seed, for NATS")
        self.flag("--nats-creds", str, "", "FILE", "a user's JWT and seed, for NATS")
        self.certificates("NATS")

    def nats_login(self) -> None:
        self.flag("--nats-user", str, "", "NAME", "the user on NATS")
        self.secret("--nats-password", "that user's password")
        self.secret("--nats-token", "a token for NATS")

    def certificates(self, broker: str) -> None:
        flag = f"--{broker.lower()}"
        self.flag(f"{flag}-ca", str, "", "FILE", f"the CA that signed the certificate of {broker}")
        self.flag(f"{flag}-cert", str, "", "FILE", f"a client certificate for {broker}")
        self.flag(f"{flag}-key", str, "", "FILE", "its private key")

    def brokers(self) -> None:
        self.nats()
        self.flag(
            "--redis-url", values.redis_url, _DEFAULTS.redis_url, "URL", "Redis, for sequences and cached responses"
        )
        self.secret("--redis-password", "the password of Redis")
        self.certificates("Redis")

    def subjects(self) -> None:
        self.flag("--namespace", values.namespace, _DEFAULTS.namespace, "NAME", "the first token of every subject")
        self.flag("--reply-prefix", values.reply_prefix, _DEFAULTS.reply_prefix, "PREFIX", "answers go only under this")

    def gateway(self) -> None:
        self.flag("--http-port", values.port, 8000, "PORT", "the port for KServe v2 over HTTP")
        self.flag("--grpc-port", values.port_or_off, 8001, "PORT", "the port for KServe v2 over gRPC; 0 for none")
        meaning = "processes that share these ports (default: half of the cores, or for `up` a quarter; 1 to 8)"
        self.flag("--gateway-processes", values.count, None, "N", meaning)
        self.flag("--id", str, _GATEWAY.id, "NAME", "the name in the server's metadata")
        meaning = "let callers on this host pass tensors in system shared memory"
        self.flag("--allow-client-shm", values.boolean, False, "BOOL", meaning)
        self.flag("--strict-readiness", values.boolean, False, "BOOL", "be ready only while every model is")
        meaning = "lines of 'infer|manage KEY [OPTION...]'; or set INFERFLEET_INFER_KEYS and INFERFLEET_MANAGE_KEYS"
        self.flag("--api-keys", values.path, None, "FILE", meaning)
        meaning = "without keys, answer HTTP requests for these host names, besides localhost and addresses; * for any"
        self.flag("--allowed-hosts", values.names, [], "A,B", meaning)
        meaning = "the hosts that jobs' webhooks may call; without a port, only the scheme's own"
        self.flag("--webhook-hosts", values.names, [], "HOST[:PORT],...", meaning)
        self.secret("--webhook-secret", "the secret from which tenants' secrets for webhooks are made")
        for protocol in "http", "grpc":
            meaning = "pass the headers whose names match this to models, as request parameters"
            self.flag(f"--{protocol}-header-forward-pattern", str, "", "REGEX", meaning)
        self.flag("--tls-cert", values.path, None, "FILE", "serve HTTP and gRPC over TLS, with this PEM certificate")
        self.flag("--tls-key", values.path, None, "FILE", "the certificate's private key")
        self.flag("--tls-client-ca", values.path, None, "FILE", "admit only callers with a certificate from this CA")
        meaning = "the largest request line with its headers, or gRPC metadata"
        self.flag("--max-header-bytes", values.count, _GATEWAY.max_header_bytes, "BYTES", meaning)
        meaning = "give up on a caller who stops sending a request"
        self.flag("--body-timeout", values.seconds, _GATEWAY.body_timeout, "SECONDS", meaning)
        self.flag(
            "--max-connections", values.count, _GATEWAY.max_connections, "N", "the most callers connected at once"
        )
        self.jobs()

    def jobs(self) -> None:
        self.flag("--max-job-bytes", values.size, _GATEWAY.max_job_bytes, "SIZE", "the largest job")
        meaning = "refuse a tenant's jobs once they, their results and its files take this much"
        self.flag("--max-job-storage", values.size, _GATEWAY.max_job_storage, "SIZE", meaning)
        meaning = "the most jobs of one tenant that have not ended"
        self.flag("--max-waiting-jobs", values.count, _GATEWAY.max_waiting_jobs, "N", meaning)
        meaning = "a job that has not ended this long after it was accepted expires"
        self.flag("--job-timeout", values.seconds, _GATEWAY.job_timeout, "SECONDS", meaning)
        meaning = "keep a job and its result this long after its end"
        self.flag("--job-retention", values.seconds, _GATEWAY.job_retention, "SECONDS", meaning)

    def worker(self) -> None:
        self.flag("--models", values.names, [], "A,B", "run only these models")
        meaning = "kill an instance whose batch takes longer; a load gets at least three times that"
        self.flag("--hang-timeout", values.seconds, 600.0, "SECONDS", meaning)
        meaning = "the most that Redis holds for response_cache; 0 turns it off"
        self.flag("--cache-bytes", values.count_or_none, _DEFAULTS.cache_bytes, "BYTES", meaning)
        meaning = "the most that instances take together, such as 8GiB; models then load when they are called"
        self.flag("--memory-budget", values.size, None, "SIZE", meaning)
        self.flag("--gpu-memory-budget", values.size, None, "SIZE", "the same for each GPU")
        self.rate_limiter()
        self.flag("--max-instances", values.count, None, "N", "scale each model by its load, up to this many instances")
        self.flag(
            "--min-instances", values.count_or_none, 0, "N", "the fewest instances when scaling; 0 loads on demand"
        )
        self.flag(
            "--scale-down-delay", values.seconds, 60.0, "SECONDS", "keep an instance this long after it was needed"
        )

    def rate_limiter(self) -> None:
        meaning = "execution_count honours the resources and priorities of instance groups; or off"
        self.flag("--rate-limit", values.one_of("off", "execution_count"), "off", "RULE", meaning)
        self.repeatable("--rate-limit-resource", [], "NAME:COUNT[:GPU]", "how much of a resource a worker has")

    def scheduler(self) -> None:
        self.flag(
            "--model-control-mode", values.one_of("none", "poll", "explicit"), "none", "MODE", "none, poll or explicit"
        )
        self.configuration()
        self.repeatable("--load-model", [], "NAME", "in explicit mode, a model to load at the start; * for all")
        self.flag("--repository-poll-secs", values.seconds, 15.0, "SECONDS", "in poll mode, the time between two looks")
        meaning = "the deadline of a request that sets none"
        self.flag("--default-timeout", values.seconds, DEFAULT_TIMEOUT_SECONDS, "SECONDS", meaning)
        self.flag("--max-queue-bytes", values.count, 256 << 20, "BYTES", "the most that one model's queue holds")
        self.flag("--max-idle-queues", values.count_or_none, 64, "N", "the most queues kept for models that sleep")

    def draining(self) -> None:
        self.flag(
            "--drain-timeout", values.seconds, DRAIN_SECONDS, "SECONDS", "how long started work may take at a stop"
        )

    def traces(self) -> None:
        self.flag("--otlp-endpoint", values.otlp_url, None, "ENDPOINT", "send traces to this OTLP/HTTP collector")
        meaning = "the share that is traced of requests with no traceparent (default: 0.01)"
        self.flag("--trace-ratio", values.share, None, "SHARE", meaning)

    def request_limits(self) -> None:
        self.flag("--max-request-bytes", values.count, _DEFAULTS.max_request_bytes, "BYTES", "the largest request")
        self.flag("--max-tensors", values.count, _DEFAULTS.max_tensors, "N", "the most inputs or outputs of a request")
        self.flag("--max-rank", values.rank, _DEFAULTS.max_rank, "N", "the most dimensions of an input")
        self.flag("--max-elements", values.count, _DEFAULTS.max_elements, "N", "the most elements of an input")
        self.flag("--max-values", values.count, _DEFAULTS.max_values, "N", "the most listed values or BYTES strings")
        self.flag("--max-fields", values.count, _DEFAULTS.max_fields, "N", "the most maps and fields in a request")
        self.flag(
            "--max-nesting", values.nesting, _DEFAULTS.max_nesting, "DEPTH", "the deepest nesting of lists and maps"
        )

    def common(self, metrics_port: int) -> None:
        self.flag("--host", str, _DEFAULTS.host, "ADDRESS", "the address that HTTP, gRPC and metrics listen on")
        self.flag(
            "--metrics-port", values.port_or_off, metrics_port, "PORT", "serves the whole fleet's metrics; 0 for none"
        )
        self.subjects()
        self.request_limits()
        self.traces()
        meaning = "the most that a gateway holds of requests, or an instance of unfetched answers"
        self.flag("--max-buffered-bytes", values.count, _DEFAULTS.max_buffered_bytes, "BYTES", meaning)
        meaning = "give up on a caller who stops reading"
        self.flag("--stall-timeout", values.seconds, _DEFAULTS.stall_timeout, "SECONDS", meaning)
        self.flag("--shared-memory", values.boolean, True, "BOOL", "pass large tensors within a host through memory")
        self.flag(
            "--log-level",
            values.one_of("debug", "info", "warning", "error"),
            "info",
            "LEVEL",
            "debug logs each request",
        )
        self.flag(
            "--log-format",
            values.one_of("auto", "text", "json"),
            "auto",
            "FORMAT",
            "auto is text on a terminal, else json",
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

    up = _Command(
        commands, "up", "Run a whole fleet, brokers included, on this machine. Takes tritonserver's flags too."
    )
    up.repository()
    up.gateway()
    up.flag("--nats-port", values.port, 4222, "PORT", "the port for producers on NATS")
    up.flag("--nats-host", str, _DEFAULTS.host, "ADDRESS", "where NATS listens; all but loopback need credentials")
    up.nats_login()
    up.flag("--data-dir", values.path, None, "DIR", "where queues are kept; by default under ~/.local/state")
    up.flag("--queue-storage", values.one_of("file", "memory"), "file", "KIND", "file, or memory to keep nothing")
    up.flag("--exit-on-error", values.boolean, False, "BOOL", "stop if a model cannot be served at the start")
    up.worker()
    up.scheduler()
    up.draining()
    up.common(metrics_port=8002)

    gateway = _Command(commands, "gateway", "Serve HTTP and gRPC callers and NATS calls from the fleet's queues.")
    gateway.brokers()
    gateway.gateway()
    gateway.draining()
    gateway.common(metrics_port=0)

    worker = _Command(commands, "worker", "Run model instances that pull from the fleet's queues.")
    worker.repository()
    worker.brokers()
    worker.worker()
    worker.flag("--cpu-fallback", values.boolean, False, "BOOL", "run KIND_GPU models on the CPU where there is no GPU")
    worker.draining()
    worker.common(metrics_port=0)

    scheduler = _Command(
        commands, "scheduler", "Announce the repository, create its queues, expire requests and route sequences."
    )
    scheduler.repository()
    scheduler.brokers()
    scheduler.flag("--queue-storage", values.one_of("file", "memory"), "file", "KIND", "file or memory")
    scheduler.flag("--queue-replicas", values.replicas, 1, "N", "copies of each queue in a NATS cluster")
    scheduler.scheduler()
    scheduler.common(metrics_port=8002)

    check = _Command(commands, "check", "Say what is honoured, ignored or unsupported, and try loading each model.")
    check.argument("paths", "a repository, a model's folder or a configuration file", nargs="+", metavar="PATH")
    check.configuration()
    check.backends()
    check.rate_limiter()
    check.argument("--no-load", "only read the files, and run none of a model's code", action="store_true")
    check.argument("--json", "print one JSON object", action="store_true")

    bench_flags.add_flags(_Command(commands, "bench", bench_flags.SUMMARY))
    batch_flags.add_flags(_Command(commands, "batch", batch_flags.SUMMARY))

    status = _Command(commands, "status", "Show the models, their load, and where their requests' time goes.")
    status.flag("--json", values.boolean, False, "BOOL", "print one JSON object")
    status.flag("--watch", values.boolean, False, "BOOL", "print again every two seconds")
    status.argument("--all", "list every model, however many there are", action="store_true")
    status.flag("--url", str, None, "URL", "ask this gateway, as http:// or https://, instead of NATS")
    bench_flags.add_gateway_flags(status)
    status.fleet_address()

    cancel = _Command(commands, "cancel", "Cancel jobs and OpenAI's batches.")
    cancel.argument("ids", "as `status` shows them", nargs="+", metavar="ID")
    cancel.argument("--tenant", "whose they are, if not the key's own; needs the right 'manage'", metavar="NAME")
    cancel.flag("--url", str, None, "URL", "a gateway, as http:// or https://; by default where `up` listens")
    bench_flags.add_gateway_flags(cancel)

    doctor = _Command(commands, "doctor", "Name the causes of slow requests and timeouts, and the settings to change.")
    doctor.flag("--seconds", values.seconds, None, "N", "watch for this long; without it, read the last five minutes")
    doctor.flag("--slow-ms", values.count, 100, "N", "how long a request has to take to be worth explaining")
    doctor.flag("--json", values.boolean, False, "BOOL", "print one JSON object")
    doctor.fleet_address()

    sequences = _Command(commands, "sequences", "List a model's live sequences, or end one.")
    sequences.argument("model", "a model with sequence_batching", metavar="MODEL")
    sequences.flag(
        "--model-version",
        values.version,
        None,
        "N",
        "the model's version; without it, all are listed and the newest match is ended",
    )
    sequences.flag("--end", str, None, "ID", "end this sequence; digits mean an integer id first, then a string")
    sequences.flag("--tenant", str, None, "NAME", "list only this tenant's sequences, or end one of them")
    sequences.flag("--json", values.boolean, False, "BOOL", "print a JSON list")
    sequences.fleet_address()

    letters = _Command(commands, "dead-letters", "List the requests that killed their instances, or send them again.")
    letters.argument("action", "list by default", nargs="?", choices=("list", "replay"), default="list")
    letters.argument("numbers", "the letters to replay; all by default", nargs="*", type=int, metavar="NUMBER")
    # INFERFLEET_MODEL says what to serve, so it must not hide letters.
    letters.argument("--model", "only this model's", metavar="NAME")
    letters.flag("--json", values.boolean, False, "BOOL", "print a JSON list")
    letters.fleet_address()

    keys = _Command(commands, "keys", "Make an API key, and print it or add it to a file of keys.")
    keys.argument("action", "what to do", choices=("new",))
    meaning = "tenant=NAME, weight=N, models=A,B, max_priority=N, max_concurrent=N or rate=PER_SECOND"
    keys.argument("options", meaning, nargs="*", metavar="OPTION")
    keys.argument("--manage", "give it the right 'manage', and not only 'infer'", action="store_true")
    keys.argument("--file", "add it to this file, which is made with mode 600 if there is none", metavar="FILE")
    return parser
