"""A scheduler's answers to requests to load and unload, in explicit mode."""

import asyncio
import dataclasses
import json
import threading
from typing import Any

import msgpack
from google.protobuf import json_format, text_format

from ...runtime.logs import log
from ...runtime.nats.wire import Message
from ...runtime.process import StartError, spawn
from ...runtime.role import Role
from ...runtime.storage.stores import StoreError, in_thread
from ...runtime.storage.uploads import Manifest, Uploaded
from ...schemas.config.pbtxt import config_schema
from ...schemas.errors import Code, InferenceError, invalid, quoted
from ...schemas.fleet.catalog import DesiredState, ModelSpec, State
from ...schemas.fleet.listing import is_safe_path
from ...schemas.wire.messages import pack
from ..policy import rollout
from .reading import Repositories, is_model_name
from .registrar import Change, Registrar


class ModelControl:
    def __init__(self, role: Role, registrar: Registrar, repositories: Repositories) -> None:
        self._bus, self._catalog, self._registrar, self._repositories = role.bus, role.catalog, registrar, repositories
        self._reading = asyncio.Lock()
        self._next_listing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        subject = self._bus.names.control(self._catalog.me.id)
        await self._bus.subscribe(subject, lambda message: spawn(self._answer(message), is_vital=False) and None)

    async def at_start(self, names: list[str]) -> Change:
        """The change that loads the models named at the start.

        What is loaded stays so. It is read again only if nothing serves it, since its files may be gone by now.
        """
        view, available = self._catalog.view, self._repositories.names
        is_first = view.desired.mode != "explicit"
        loaded = {} if is_first else view.desired.wanted
        names = available if "*" in names else names
        if missing := [name for name in names if name not in available and name not in loaded]:
            if is_first:
                raise StartError(f"--load-model: no repository has a model {quoted(missing[0])}")
            log.error("--load-model names models that no repository has", models=missing)
        served = {spec.name for spec, _, status in view.statuses() if status.state is State.READY and not is_first}
        served |= {name for name, spec in loaded.items() if spec.uploaded}
        idle = [name for name in dict.fromkeys([*names, *loaded]) if name not in served and name not in missing]
        try:
            specs = await self._read(idle, {name: spec.override for name, spec in loaded.items()}, served)
        except InferenceError as error:
            raise StartError(f"--load-model: {error.message}") from None

        def change(desired: DesiredState) -> DesiredState:
            desired = rollout.load(desired, specs, [name for name in names if name not in missing], self._catalog.view)
            return dataclasses.replace(desired, available=available)

        return change

    async def _answer(self, message: Message) -> None:
        if not self._bus.may_answer(message.reply):
            return
        await self._registrar.has_started.wait()
        answer: dict[str, Any] = {}
        try:
            order = msgpack.unpackb(message.data)
            if not self._registrar.is_writer:
                answer = {"ask_again": True}
            elif order["verb"] == "load":
                await self._load(order["model"], order["config"], order["files"])
            elif order["verb"] == "unload":
                await self._unload(order["model"], order["dependents"])
            else:
                # Callers share the one that has not begun, or with a slow store they would pile up in front of loads.
                self._next_listing = self._next_listing or spawn(self._list(), is_vital=False)
                await self._next_listing
        except InferenceError as error:
            answer = {"code": error.code, "message": error.message}
        except Exception as error:
            log.exception("a request to load or unload failed")
            answer = {"code": Code.INTERNAL, "message": f"the scheduler failed with {type(error).__name__}: {error}"}
        self._bus.send(message.reply, pack({**answer, "revision": self._catalog.view.desired.revision}))

    async def _list(self) -> None:
        async with self._reading:
            self._next_listing = None
            await in_thread(lambda _: self._repositories.list_models())
        await self._change(lambda desired: desired)

    async def _change(self, change: Change) -> None:
        available = self._repositories.names
        await self._registrar.change(lambda desired: change(dataclasses.replace(desired, available=available)))

    async def _load(self, model: str, config: str | None, files: Manifest) -> None:
        wanted = self._catalog.view.desired.wanted
        overrides = {name: spec.override for name, spec in wanted.items()}
        overrides[model] = "" if config is None else _as_text(model, config)
        if files and (not is_model_name(model) or not is_safe_path(model) or "/" in model):
            raise invalid(f"{quoted(model)} cannot be a model's name")
        specs = await self._read([model], overrides, {name for name, spec in wanted.items() if spec.uploaded}, files)
        if not specs:
            # Up to the colon, these are Triton's words.
            message = f"failed to load {quoted(model)}, failed to poll from model repository: no repository has it"
            raise InferenceError(Code.INTERNAL, message)
        await self._change(lambda desired: rollout.load(desired, specs, [model], self._catalog.view))

    async def _read(
        self, models: list[str], overrides: dict[str, str], skipped: set[str], files: Manifest | None = None
    ) -> list[ModelSpec]:
        """Reads models and, recursively, their steps, except those `skipped`. `files` are the first model's."""
        uploaded = Uploaded(self._bus, files or {})

        def read_one(name: str, stop: threading.Event) -> ModelSpec | None:
            if files and name == models[0]:
                spec = self._repositories.read_uploaded(name, uploaded, overrides[name], stop)
                return dataclasses.replace(spec, uploaded=files)
            return self._repositories.read(name, overrides.get(name, ""), stop)

        def read(stop: threading.Event) -> list[ModelSpec]:
            self._repositories.list_models()
            names, specs = list(models), []
            for name in names:
                if spec := read_one(name, stop):
                    specs.append(spec)
                    names += dict.fromkeys(step for step, _ in spec.steps if step not in names and step not in skipped)
            return specs

        async with self._reading:
            try:
                return await in_thread(read)
            except StoreError as error:
                raise InferenceError(Code.UNAVAILABLE, f"failed to poll from model repository: {error}") from None

    async def _unload(self, model: str, with_dependents: bool) -> None:
        going, is_named = {model}, True
        while going:
            steps = rollout.steps_of(self._catalog.view.desired, going) if with_dependents else set()
            await self._change(lambda r, g=going, n=is_named: rollout.unload(r, g if n else rollout.unneeded(r, g)))
            # An ensemble's running requests still need its steps.
            while steps and self._is_finishing(going):
                await self._catalog.next_change(None)
            going, is_named = rollout.unneeded(self._catalog.view.desired, steps), False

    def _is_finishing(self, models: set[str]) -> bool:
        view = self._catalog.view
        return any(report.model in models and report.model not in view.desired.serving for report in view.reports())


def _as_text(model: str, config: str) -> str:
    """Converts Triton's JSON to a config.pbtxt. Never empty, which would mean that there is no override."""
    try:
        message = json_format.Parse(config, config_schema()())
        given = json.loads(config)
        is_zero = not message.max_batch_size and any(
            given.get(k) is not None for k in ("max_batch_size", "maxBatchSize")
        )
        # The text format leaves a zero out, and this one turns batching off.
        return text_format.MessageToString(message, as_utf8=True) + ("max_batch_size: 0\n" if is_zero else "\n")
    except (json_format.Error, ValueError, TypeError, AttributeError, RecursionError) as error:
        problem = " ".join(str(error).split())[:300]
        raise invalid(f"failed to load {quoted(model)}, Invalid config override: {problem}") from None
