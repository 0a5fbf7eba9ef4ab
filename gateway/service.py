"""The gateway: HTTP and gRPC servers and a forwarder of NATS calls, on one connection to the fleet."""

import asyncio
import time
from functools import partial

from ..runtime.jobs.store import WEBHOOK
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
from .nats.calls import CallForwarder
from .nats.jobs import JobSubjects
from .nats.key_limits import KeyLimits
from .nats.producers import ProducerForwarder
from .nats.questions import answer_questions
from .openai.batches.driver import drive_batch
from .options import GatewayOptions


class Gateway:
    def __init__(self, settings: Settings, options: GatewayOptions) -> None:
        http_port = options.http_port
        if options.grpc_port == http_port:
            raise StartError("--http-port and --grpc-port must differ")
        check_patterns(options)
        require_free_port(settings.host, http_port, "--http-port")
        self._role = Role(settings, "gateway")
        self._core = Core(self._role, options)
        self._control = control = Control(self._role, self._core)
        limits = KeyLimits(self._core)
        self._calls = CallForwarder(self._role, limits)
        self._producers = ProducerForwarder(self._role, self._core.keys, limits, self._calls)
        app = HttpApp(self._core, control)
        self._runner, self._job_routes = Runner(self._core, app.replay), app.job_routes
        self._webhooks = WebhookSender(self._core.webhooks)
        self._core.jobs.queue.handlers |= {WEBHOOK: self._webhooks.deliver, BATCH: partial(drive_batch, self._core)}
        self._job_subjects = JobSubjects(self._core, app.job_routes, self._producers.authorize)
        self._http = Server(options, settings.max_request_bytes, app.serve, app.describe_refusal)
        self._rpc = None
        if options.grpc_port:
            from .grpc.server import RpcServer  # A gateway without it saves the memory.

            self._rpc = RpcServer(self._role, self._core, control, options.grpc_port)
        self._drain_seconds = options.drain_timeout
        ports = {"http": http_port, "grpc": options.grpc_port}
        self._addresses = {protocol: f"{settings.host}:{port}" for protocol, port in ports.items() if port}

    async def run(self) -> None:
        # Listening comes first, so that health checks can say what the gateway is waiting for.
        await self._http.start(self._role.settings.host, self._role.settings.stall_timeout)
        if self._rpc:
            await self._rpc.start()
        spawn(self._core.keys_file.follow(self._core.keys.replace))
        await self._role.join()
        # So that statistics keep the counts of workers that leave.
        await self._role.survey.listen()
        await self._core.producer.start()
        await self._core.admissions.start(self._role.bus)
        await self._core.quotas.start()
        await self._calls.start()
        await self._producers.start()
        await self._job_subjects.start()
        await answer_questions(self._role.bus, self._core, self._control)
        self._core.refusal = None
        await self._runner.start()
        if self._rpc:
            self._rpc.note_readiness()
        log.info("gateway is ready", **self._addresses)

    async def stop(self) -> None:
        self._core.refusal = "the gateway is stopping"
        self._http.is_draining = True
        if self._rpc:
            self._rpc.drain()
        self._job_routes.end_waits()
        self._runner.is_stopping = True
        await self._producers.stop()
        await self._calls.stop()
        await self._job_subjects.stop()
        await self._runner.stop(deadline := time.monotonic() + self._drain_seconds)
        while (self._http.in_flight or (self._rpc and self._rpc.in_flight)) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._core.producer.cancel_all(InferenceError(Code.UNAVAILABLE, "the gateway stopped before the answer came"))
        if self._rpc:
            await self._rpc.stop(2)
        await self._http.stop(2)
        await self._webhooks.close()
        await self._role.leave()
