"""The `inferfleet` command. Each process imports only the role that it runs."""

import argparse
import asyncio
import os
import signal
import sys
from typing import Protocol

import uvloop

from ..runtime.folders import require_repository
from ..runtime.logs import configure_logs
from ..runtime.process import StartError, prepare_role, stop_signal, unless_stopped
from ..runtime.settings import Settings
from .options import build_parser


class Service(Protocol):
    async def run(self) -> None: ...
    async def stop(self) -> None: ...


def _create(options: argparse.Namespace, settings: Settings) -> Service:
    if "model_repository" in options:
        require_repository(options.model_repository)
    if options.command == "up":
        from .up import Fleet

        return Fleet(options)
    prepare_role(settings.nats_url)
    if options.command == "gateway":
        from ..gateway.service import Gateway

        return Gateway(settings, options.http_port, options.strict_readiness, options.drain_timeout)
    if options.command == "worker":
        from ..workers.supervisor import Supervisor

        return Supervisor(
            settings, options.model_repository, options.models, options.cpu_fallback, options.drain_timeout
        )
    from ..runtime.queues import Storage
    from ..scheduler.service import Scheduler

    storage = Storage(options.queue_storage, options.queue_replicas)
    return Scheduler(settings, options.model_repository, storage, options.default_timeout)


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


def main() -> None:
    options = build_parser().parse_args()
    settings = Settings(
        **{name: value for name, value in vars(options).items() if name in Settings.__dataclass_fields__}
    )
    configure_logs(settings, role=options.command)
    try:
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            if options.command == "sequences":
                from .sequences import show_or_end

                runner.run(show_or_end(options, settings))
            else:
                runner.run(_serve(options, settings))
    except StartError as error:
        sys.exit(f"inferfleet {options.command}: {error}")
