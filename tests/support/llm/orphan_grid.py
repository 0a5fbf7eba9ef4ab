"""Brings requests into each state on a real fleet, makes their callers leave, and notes what follows."""

import asyncio
import base64
import contextlib
import json
import os
import re
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import nats

from support.llm.llm_models import tiny_model
from support.llm.orphan_callers import CALLERS, CallerProcess, Order, fall_silent
from support.models import write_model
from support.ports import free_port
from support.waiting import PATIENCE, wait_until

STALL_SECONDS, SETTLE_SECONDS = 3, 2
_PARAMETERS = {"kv_cache_tokens": 1024, "block_size": 4, "max_batch_tokens": 32, "max_tokens_limit": 1000}
_MODELS = {"full": {"family": "llama"}, "windowed": {"family": "mistral", "sliding_window": 16}}


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value


class Notes:
    """A file that orphan_site/sitecustomize.py writes."""

    def __init__(self, path):
        self._path, self._offset, self._lines = path, 0, []
        path.touch()

    def __call__(self):
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole = file.read().rpartition(b"\n")[0]
        self._offset += len(whole) + bool(whole)
        self._lines += map(json.loads, whole.splitlines())
        return self._lines


class Engine:
    def __init__(self, folder, model):
        self.model, self.gate = model, folder / f"{model}.shut"
        self.steps, self.started = Notes(folder / f"{model}.steps"), Notes(folder / f"{model}.started")

    @property
    def states(self):
        return self.steps()[-1]["states"] if self.steps() else {}

    async def reaches(self, state, *names):
        await until(lambda: all(self.states.get(name) == state for name in names))

    def hurry(self, name):
        (self.gate.parent / f"{name}.hurry").touch()

    def last_steps_of(self, name):
        """The last that had it, and the first without."""
        steps = self.steps()
        last = max(index for index, step in enumerate(steps) if name in step["states"])
        return steps[last], steps[last + 1]


def start_fleet(cluster):
    notes = cluster.folder / "notes"
    notes.mkdir()
    parameters = {**_PARAMETERS, "orphan_settle_seconds": SETTLE_SECONDS}
    config = "".join(f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}\n' for k, v in parameters.items())
    for name, options in _MODELS.items():
        folder = write_model(cluster.repository, name, 'backend: "llm"\n' + config, {})
        tiny_model(folder / "1", max_position_embeddings=1024, **options)
    site = {"PYTHONPATH": str(Path(__file__).with_name("orphan_site")), "ORPHAN_NOTES": str(notes)}
    cluster.nats(), cluster.scheduler(), cluster.gateway("--stall-timeout", STALL_SECONDS)
    cluster.the_worker = cluster.worker("--stall-timeout", STALL_SECONDS, environment=site | {"OMP_NUM_THREADS": "1"})
    cluster.engines, cluster.breaker = {name: Engine(notes, name) for name in _MODELS}, notes / "broken"
    # Importing transformers can take long on a loaded machine.
    wait_until(lambda: all(map(cluster.is_ready, _MODELS)), 4 * PATIENCE)


@dataclass
class Cell:
    """One request, and what became of it. Times are in `time.time()`."""

    order: Order
    call: asyncio.Future
    way: "Way"
    left_at: float = 0.0
    state_on_leaving: str = ""
    last_state: str = ""
    stopped_at: float = 0.0
    # In the engine's first step without it: blocks that are held, but by no sequence.
    leaked_blocks: int = 0
    heard: object = None


@dataclass
class Way:
    """A caller, and how it leaves: "close", "timeout", "stall", "kill", "freeze" or "vanish"."""

    caller: object
    act: str
    pid: int = 0

    def leave(self, cells):
        if self.act in ("kill", "freeze"):
            os.kill(self.pid, signal.SIGKILL if self.act == "kill" else signal.SIGSTOP)
        elif self.act == "stall":
            self.caller.reads.clear()
        while self.act == "vanish" and self.caller.links:
            fall_silent(self.caller.links.pop())
        for cell in cells if self.act == "close" else ():
            cell.call.cancel()

    def come_back(self):
        if self.act == "freeze":
            os.kill(self.pid, signal.SIGCONT)
        elif self.act == "stall":
            self.caller.reads.set()


class Scene(contextlib.AsyncExitStack):
    def __init__(self, cluster):
        super().__init__()
        self.cluster, self.cells = cluster, {}

    async def __aenter__(self):
        self._link = await nats.connect(self.cluster.nats_url)
        self.push_async_callback(self._link.close)
        return self

    def caller(self, route, port=None):
        caller = CALLERS[route](port or self._port_of(route))
        self.push_async_callback(caller.close)
        return caller

    def _port_of(self, route):
        return self.cluster.http_port if route == "http" else self.cluster.nats_port

    async def way(self, name):
        """`name` is an act and a route, or "gateway" for an HTTP caller's own."""
        act, route = name.split("_")
        if route == "gateway":
            gateway = self.cluster.role("gateway", "--http-port", port := free_port())
            self.callback(gateway.kill)
            await until(lambda: gateway.events("gateway is ready"))
            return Way(self.caller("http", port), act, gateway.pid)
        if act not in ("kill", "freeze"):
            return Way(self.caller(route), act)
        process = await CallerProcess.start(route, self._port_of(route))
        self.push_async_callback(process.close)
        return Way(process, act, process.pid)

    def call(self, caller, order):
        self.callback((call := asyncio.ensure_future(caller.call(order))).cancel)
        return call

    def send(self, way, order):
        cell = self.cells[order.name] = Cell(order, self.call(way.caller, order), way)
        cell.left_at = time.time() + order.timeout
        return cell

    async def _ask(self, operation, **body):
        return json.loads((await self._link.request(f"$JS.API.{operation}", json.dumps(body).encode(), PATIENCE)).data)

    async def stored(self, model):
        state = (await self._ask(f"STREAM.INFO.inferfleet_{model}", deleted_details=True))["state"]
        numbers = range(state["first_seq"], state["last_seq"] + 1) if state["messages"] else ()
        return set(numbers) - set(state.get("deleted") or ())

    async def queued(self, model, cells, known=()):
        """Waits until they are stored, and gives by their numbers those that no instance has been delivered."""
        found, read, by_name = {}, set(known), {cell.order.name.encode(): cell for cell in cells}
        async with asyncio.timeout(PATIENCE):
            while len(found) < len(cells):
                for number in await self.stored(model) - read:
                    reply = await self._ask(f"STREAM.MSG.GET.inferfleet_{model}", seq=number)
                    data = base64.b64decode(reply["message"]["data"]) if "message" in reply else b""
                    if (salt := re.search(rb'cache_salt[\\": ]+([\w-]+)', data)) and salt[1] in by_name:
                        found[number] = by_name[salt[1]]
                    read.add(number)
                await asyncio.sleep(0.02)
        delivered = (await self._ask(f"CONSUMER.INFO.inferfleet_{model}.default"))["delivered"]["stream_seq"]
        return {number: cell for number, cell in found.items() if number > delivered}

    async def leave(self, cells, queued=None):
        """All at once. Returns when they have all stopped, and those callers that can have come back."""
        queued, ways = queued or {}, {id(cell.way): cell.way for cell in cells}.values()
        in_queue = {cell.order.name for cell in queued.values()}
        for cell in cells:
            states, name = self.cluster.engines[cell.order.model].states, cell.order.name
            cell.state_on_leaving = states.get(name, "queued" if name in in_queue else "nowhere")
        for way in ways:
            for cell in (theirs := [cell for cell in cells if cell.way is way]):
                cell.left_at = min(cell.left_at, time.time()) if way.act != "timeout" else cell.left_at
            way.leave(theirs)
        await asyncio.gather(
            self._follow_queue(queued), *(self._follow(cell) for cell in cells if cell.order.name not in in_queue)
        )
        for way in ways:
            way.come_back()
        for cell in cells:
            if cell.way.act in ("timeout", "freeze", "stall"):
                cell.heard = await asyncio.wait_for(cell.call, PATIENCE)

    async def _follow(self, cell):
        engine, name = self.cluster.engines[cell.order.model], cell.order.name
        async with asyncio.timeout(PATIENCE):
            while name in engine.states:
                await asyncio.sleep(0.1)
        last, after = engine.last_steps_of(name)
        cell.last_state, cell.stopped_at = last["states"][name], after["at"]
        cell.leaked_blocks = after["held"] - after["owned"]

    async def _follow_queue(self, queued):
        left = dict(queued)
        async with asyncio.timeout(PATIENCE):
            while left:
                engine = self.cluster.engines[next(iter(left.values())).order.model]
                for number in left.keys() - await self.stored(engine.model):
                    cell = left.pop(number)
                    cell.stopped_at = time.time()
                    cell.last_state = "started" if cell.order.name in engine.started() else "queued"
                await asyncio.sleep(0.05)
