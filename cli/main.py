"""The `inferfleet` command. Each process imports only the role that it runs."""

import argparse
import asyncio
import importlib
import os
import signal
import sys
from collections.abc import Coroutine
from typing import Any, Protocol

import uvloop

from ..runtime.process import StartError, first_of, prepare_process, prepare_role, stop_signal, unless_stopped
from ..runtime.settings import Settings
from ..runtime.storage.folders import require_repositories
from ..runtime.telemetry.tracing import flush_traces, why_no_traces
from ..schemas.fleet.catalog import from_fields
from .access import check_redis_access, warnings_about
from .local_login import with_local_login
from .options import build_parser
from .up.triton_flags import translate

_INQUIRIES = {"sequences": ".sequences", "dead-letters": ".dead_letters", "doctor": ".doctor", "status": ".status"}
_CONNECT_SECONDS = 3.0


class Service(Protocol):
    async def run(self) -> None: ...
    async def stop(self) -> None: ...


def _create(options: argparse.Namespace, settings: Settings) -> Service:
    if "model_repository" in options:
        if not (options.model_repository or options.model):
            raise StartError("there is nothing to serve: give --model-repository, --model or both")
        require_repositories(options.model_repository)
    if getattr(options, "min_instances", 0) > (getattr(options, "max_instances", None) or 0):
        raise StartError("--min-instances needs a --max-instances that is at least as large")
    if getattr(options, "load_model", None) and options.model_control_mode != "explicit":
        raise StartError("--load-model needs --model-control-mode explicit")
    if "*" in getattr(options, "load_model", ()) and len(set(options.load_model)) > 1:
        raise StartError("--load-model '*' must be the only --load-model")
    if problem := why_no_traces(settings):
        if settings.otlp_endpoint:
            raise StartError(f"--otlp-endpoint: {problem}")
        # A platform may set OpenTelemetry's variables for every process, which must not keep one from serving.
        print(f"inferfleet {options.command}: warning: {problem}", file=sys.stderr)
    if options.command == "up":
        from .up.fleet import Fleet

        return Fleet(options)
    check_redis_access(settings)
    prepare_role(settings.nats_url)
    if options.command == "gateway":
        from ..gateway.options import GatewayOptions
        from ..gateway.service import Gateway
        from .gateway_processes import count_gateway_processes

        if (count := count_gateway_processes(options)) == 1:
            return Gateway(settings, from_fields(GatewayOptions, vars(options)))
        from ..gateway.processes.parent import GatewayParent

        return GatewayParent(settings, from_fields(GatewayOptions, vars(options)), count)
    if options.command == "worker":
        from ..workers.supervisor.model_manager import WorkerOptions
        from ..workers.supervisor.service import Supervisor

        return Supervisor(settings, from_fields(WorkerOptions, vars(options)))
    from ..scheduler.service import Scheduler, SchedulerOptions

    return Scheduler(settings, from_fields(SchedulerOptions, vars(options)))


async def _serve(options: argparse.Namespace, settings: Settings) -> None:
    stop = stop_signal()
    service = _create(options, settings)
    try:
        await unless_stopped(service.run(), stop)
        await stop.wait()
    finally:
        # A second Ctrl-C does not wait for the drain.
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, os._exit, 130)
        await service.stop()
        flush_traces()


async def _inquire(options: argparse.Namespace, settings: Settings) -> None:
    """Runs a command that talks to a fleet without joining it."""
    prepare_role(settings.nats_url)
    from ..runtime.nats.bus import BROKER_ERRORS, Bus

    command = importlib.import_module(_INQUIRIES[options.command], __package__)
    bus = Bus(with_local_login(settings), f"inferfleet {options.command}", quiet=True)
    denied: asyncio.Queue[str] = asyncio.Queue()
    bus.on_denied.append(denied.put_nowait)

    async def end_when_denied() -> None:
        """Ends the command when NATS denies a subject. NATS drops such a message, so it would wait in vain."""
        raise StartError(f"this NATS user lacks the permission for {await denied.get()}; use the fleet's own user")

    try:
        if not await bus.connect_within(_CONNECT_SECONDS):
            raise StartError(f"{bus.why_unreachable}; start the fleet, or give its --nats-url")
        await first_of(command.run(bus, options), end_when_denied())
    except BROKER_ERRORS as error:
        raise StartError(f"NATS does not answer: {str(error) or 'timed out'}") from None
    finally:
        await bus.close()


def _work_of(options: argparse.Namespace, settings: Settings) -> Coroutine[Any, Any, None]:
    if options.command == "bench":
        from .bench import command

        return command.run(options, settings)
    if options.command == "cancel":
        from . import cancel

        return cancel.run(options, settings)
    if options.command == "status" and options.url:
        from . import status

        return status.ask_gateway(options, settings)
    return (_inquire if options.command in _INQUIRIES else _serve)(options, settings)


def main() -> None:
    arguments, warnings = sys.argv[1:], []
    if arguments[:1] == ["up"]:
        try:
            translated, warnings = translate(arguments[1:])
        except StartError as error:
            sys.exit(f"inferfleet up: {error}")
        arguments = ["up", *translated]
    options, rest = (parser := build_parser()).parse_known_args(arguments)
    if options.command == "keys" and not any(word.startswith("-") for word in rest):
        from . import keys

        # argparse takes no more of a list of arguments once a flag has come between them.
        options.options += rest
        sys.exit(keys.run(options))
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if options.command == "check":
        from . import check

        sys.exit(check.run(options))
    settings = from_fields(Settings, vars(options))
    prepare_process()
    from ..runtime.logs import configure_logs

    configure_logs(settings, role=options.command)
    for warning in [*warnings, *warnings_about(arguments)]:
        # Not through the log, whose level may hide it.
        print(f"inferfleet {options.command}: warning: {warning}", file=sys.stderr)
    try:
        if options.command == "batch":
            from .batch import command

            sys.exit(command.run(options, settings))
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.run(_work_of(options, settings))
        print(end="", flush=True)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        if options.command not in (*_INQUIRIES, "bench", "cancel"):
            raise
        # A reader such as `head` has had enough. Python would otherwise try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except StartError as error:
        sys.exit(f"inferfleet {options.command}: {error}")
