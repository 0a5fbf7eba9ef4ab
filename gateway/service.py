"""The gateway: HTTP and gRPC servers and a forwarder of NATS calls, on one connection to the fleet."""

import asyncio
import time
from functools import partial

from ..runtime.jobs.queue import WEBHOOK
from ..runtime.logs import log
from ..runtime.process import StartError, require_free_port, spawn
from ..runtime.role import Role
from ..runtime.settings import Settings
from ..schemas.batches import BATCH
from ..schemas.errors import Code, InferenceError
from .control import Control
from .core import Core
from .forwarding import check_patterns
from .http.app import HttpApp
from .http.server.listener import Server
from .jobs.runner import Runner
from .jobs.webhooks.sender import WebhookSender
from .keys_file import KeysFile
from .nats.calls import CallForwarder
from .nats.jobs import JobSubjects
from .nats.key_limits import KeyLimits
from .nats.producers import ProducerForwarder
from .nats.questions import answer_questions
from .openai.batches.driver import drive_batch
from .options import GatewayOptions


def check_options(settings: Settings, options: GatewayOptions) -> dict[str, int]:
    """Raises StartError for ports and patterns that cannot work. Returns the ports that are in use, by protocol."""
    if options.grpc_port == options.http_port:
        raise StartError("--http-port and --grpc-port must differ")
    check_patterns(options)
    ports = {name: port for name, port in (("http", options.http_port), ("grpc", options.grpc_port)) if port}
    for protocol, port in ports.items():
        require_free_port(settings.host, port, f"--{protocol}-port")
    return ports


def log_ready(host: str, ports: dict[str, int], **details: int) -> None:
    log.info("gateway is ready", **{protocol: f"{host}:{port}" for protocol, port in ports.items()}, **details)


class Gateway:
    def __init__(self, settings: Settings, options: GatewayOptions) -> None:
        self._ports, self._keys_file = check_options(settings, options), KeysFile(options.api_keys)
        self._assemble(Core(Role(settings, "gateway"), options, self._keys_file.grants))

    def _assemble(self, core: Core) -> None:
        self._core, self._role, options = core, core.role, core.options
        self._control = control = Control(self._role, core)
        limits = KeyLimits(core)
        self._calls = CallForwarder(self._role, limits)
        self._producers = ProducerForwarder(self._role, core.keys, limits, self._calls)
        app = HttpApp(core, control)
        self._runner, self._job_routes = Runner(core, app.replay), app.job_routes
        self._webhooks = WebhookSender(core.webhooks, core.jobs)
        core.jobs.queue.handlers |= {WEBHOOK: self._webhooks.deliver, BATCH: partial(drive_batch, core)}
        self._job_subjects = JobSubjects(core, app.job_routes, self._producers.authorize)
        self._http = Server(options, core.settings.max_request_bytes, app.serve, app.describe_refusal)
        self._rpc = None
        if options.grpc_port:
            from .grpc.server import RpcServer  # A gateway without it saves the memory.

            self._rpc = RpcServer(self._role, core, control, options.grpc_port)

    async def run(self) -> None:
        # Listening comes first, so that health checks can say what the gateway is waiting for.
        await self._http.start(self._role.settings.host, self._role.settings.stall_timeout)
        if self._rpc:
            await self._rpc.start()
        spawn(self._keys_file.follow(self._core.keys.replace))
        await self._join()
        await self._serve(is_primary=True)
        log_ready(self._role.settings.host, self._ports)

    async def _join(self) -> None:
        await self._role.join()
        # So that statistics keep the counts of workers that leave.
        await self._role.survey.listen()
        await self._core.producer.start()
        await self._core.admissions.start(self._role.bus)
        await self._core.quotas.start()

    async def _serve(self, is_primary: bool) -> None:
        """Of several processes, only the primary takes work from NATS. Another may become it later."""
        if is_primary:
            await self._calls.start()
            await self._producers.start()
            await self._job_subjects.start()
            await answer_questions(self._role.bus, self._core, self._control)
        self._core.refusal = None
        if is_primary:
            await self._runner.start()
        if self._rpc:
            self._rpc.note_readiness()

    async def stop(self) -> None:
        await self._drain()
        await self._close()

    async def _drain(self) -> None:
        self._core.refusal = "the gateway is stopping"
        self._http.is_draining = True
        if self._rpc:
            self._rpc.drain()
        self._job_routes.end_waits()
        self._runner.is_stopping = True
        await self._producers.stop()
        await self._calls.stop()
        await self._job_subjects.stop()
        await self._runner.stop(deadline := time.monotonic() + self._core.options.drain_timeout)
        while (self._http.in_flight or (self._rpc and self._rpc.in_flight)) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._core.producer.cancel_all(InferenceError(Code.UNAVAILABLE, "the gateway stopped before the answer came"))

    async def _close(self) -> None:
        if self._rpc:
            await self._rpc.stop(2)
        await self._http.stop(2)
        await self._webhooks.close()
        await self._role.leave()
