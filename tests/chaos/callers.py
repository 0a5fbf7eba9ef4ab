"""Callers of every kind. Each request has a value of its own, so a crossed answer is a wrong one."""

import asyncio
import contextlib
import itertools
import json
import math
import time
from dataclasses import dataclass

import msgpack
import nats.errors
import numpy as np

from chaos.fleet import TENANTS, WITH_SEQUENCES
from inferfleet.client import InferenceError
from support.callers import body_of, floats_in
from support.sequences import output, step


@dataclass(slots=True)
class Outcome:
    way: str
    tenant: str
    model: str
    expected: float
    sent_at: float
    ended_at: float = 0.0
    got: float | None = None
    # "NOT_ACCEPTED", "SILENCE", or what the fleet said.
    error: str = ""


class HttpLink:
    """A connection to a gateway, which is made again after it breaks. A library would take the fleet's cores."""

    def __init__(self, port):
        self._port, self._streams = port, None

    async def call(self, method, path, tenant, body=b"", headers=None):
        """Returns the status, the head in lower case, and the content."""
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {tenant}\r\n{lines}"
        try:
            reader, writer = self._streams = self._streams or await asyncio.open_connection("127.0.0.1", self._port)
            writer.write(b"%bContent-Length: %d\r\n\r\n%b" % (head.encode(), len(body), body))
            head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
            return int(head.split()[1]), head, await reader.readexactly(int(header_in(head, "content-length")))
        except BaseException as error:
            self.close()
            if isinstance(error, OSError | EOFError):
                raise InferenceError("NOT_ACCEPTED", "the connection closed") from None
            raise

    def close(self):
        if self._streams:
            self._streams[1].close()
            self._streams = None


def header_in(head, name):
    return head.partition(f"\r\n{name}: ")[2].partition("\r\n")[0]


class Callers:
    longest_sequence = 200

    def __init__(self, fleet, dice, timeout):
        self.outcomes, self.is_running = [], False
        # After this many requests callers take their time, except while a fault is striking.
        self.enough, self.is_striking = math.inf, False
        self._fleet, self._dice, self._timeout = fleet, dice, timeout
        self._numbers, self._sequence_ids = itertools.count(1), {}

    @contextlib.asynccontextmanager
    async def calling(self, ways=("http", "nats", "client")):
        cluster = self._fleet.cluster
        async with cluster.client() as client, cluster.producer() as producer:
            loops = self._loops(client, producer)
            self.is_running = True
            tasks = [asyncio.ensure_future(loop(*arguments)) for way in ways for loop, *arguments in loops[way]]
            try:
                yield
            finally:
                self.is_running = False
                await asyncio.gather(*tasks)

    def _loops(self, client, producer):
        """For each way of calling, the callers: a method and its arguments."""
        return {
            "http": [
                *[(self._over_http, n, "quick", TENANTS[n // 12]) for n in range(24)],
                *[(self._over_http, n, "contested", TENANTS[n // 10]) for n in range(14)],
                *[(self._steps_over_http, n, WITH_SEQUENCES[n // 2], TENANTS[n % 2]) for n in range(4)],
            ],
            "nats": [(self._over_nats, producer.connection)] * 8,
            "client": [(self._large, client), *[(self._steps_ahead, client, m) for m in WITH_SEQUENCES * 2]],
        }

    async def _record(self, way, tenant, model, expected, call):
        self.outcomes.append(outcome := Outcome(way, tenant, model, expected, time.monotonic()))
        try:
            async with asyncio.timeout(self._timeout + 3):
                outcome.got = await call
        except InferenceError as error:
            outcome.error = f"{error.code}: {error.message}"
        except TimeoutError:
            outcome.error = "SILENCE"
        outcome.ended_at = time.monotonic()
        if outcome.error:
            await asyncio.sleep(0.1)
        elif len(self.outcomes) > self.enough and not self.is_striking and model != "contested":
            await asyncio.sleep(0.25)
        return not outcome.error

    def _value(self):
        # Exact as an FP32.
        return next(self._numbers) % (1 << 23)

    def _shared_id(self, tenant, model):
        """The newest id that any tenant has used, or the next if this tenant has used it itself."""
        newest, users = self._sequence_ids.get(model, (0, {tenant}))
        self._sequence_ids[model] = (self._value(), {tenant}) if tenant in users else (newest, {*users, tenant})
        return self._sequence_ids[model][0]

    async def _post(self, link, tenant, model, body):
        body["parameters"] = (
            {**body.get("parameters", {}), "timeout": self._timeout * 10**6} if model != "quick" else {}
        )
        status, _, content = await link.call("POST", f"/v2/models/{model}/infer", tenant, json.dumps(body).encode())
        if "error" in (answer := json.loads(content)):
            raise InferenceError(str(status), answer["error"])
        return output(answer) if model in WITH_SEQUENCES else floats_in(answer)[0]

    async def _over_http(self, number, model, tenant):
        link = HttpLink(self._fleet.ports[number % 2])
        while self.is_running:
            value = self._value()
            await self._record("http", tenant, model, value + 1, self._post(link, tenant, model, body_of(value)))

    async def _steps_over_http(self, number, model, tenant):
        """Both tenants use the same ids at the same time, so state that crosses is a wrong sum."""
        link = HttpLink(self._fleet.ports[number % 2])
        while self.is_running:
            sequence_id, total, length = self._shared_id(tenant, model), 0, self._dice.randint(1, self.longest_sequence)
            for index in range(length):
                total += (x := self._dice.randint(1, 1000))
                is_last = index == length - 1 or not self.is_running
                call = self._post(link, tenant, model, step(sequence_id, x, start=not index, end=is_last))
                if not await self._record("http", tenant, model, total, call) or is_last:
                    break

    async def _steps_ahead(self, client, model):
        """Four steps at a time, sent without waiting."""

        async def send(sequence_id, x, **marks):
            options = {"sequence_id": sequence_id, "timeout": self._timeout, **marks}
            return (await client.infer(model, {"x": np.int32([[x]])}, **options))["sum"].item()

        while self.is_running:
            sequence_id, total, rounds = f"s{self._value()}", 0, self._dice.randint(1, 50)
            for turn in range(rounds):
                calls, is_last = [], turn == rounds - 1 or not self.is_running
                for index in range(4):
                    total += (x := self._dice.randint(1, 1000))
                    call = send(sequence_id, x, sequence_start=turn == index == 0, sequence_end=is_last and index == 3)
                    calls.append(self._record("client", "", model, total, call))
                if not all(await asyncio.gather(*calls)) or is_last:
                    break

    async def _large(self, client):
        """These go by ticket both ways."""

        async def send(value):
            y = (await client.infer("quick", {"x": np.full((1, 50_000), value, np.float32)}, timeout=self._timeout))[
                "y"
            ]
            return y[0, 0].item() if (y == y[0, 0]).all() else -1

        while self.is_running:
            value = self._value()
            await self._record("client", "", "quick", value + 1, send(value))
            await asyncio.sleep(0.02)

    async def _over_nats(self, connection):
        inbox, answers = connection.new_inbox(), {}

        async def hear(message):
            if (future := answers.pop(message.subject, None)) and not future.done():
                future.set_result(msgpack.unpackb(message.data))

        async def send(value):
            reply = f"{inbox}.{value}"
            future = answers[reply] = asyncio.get_running_loop().create_future()
            data, connected = (
                msgpack.packb({**body_of(value, timeout=self._timeout * 10**6), "reply": reply, "tenant": "cy"}),
                None,
            )
            while not future.done():
                # As docs/reference/nats.md says: an answer that comes while its producer is disconnected is gone.
                if connected != (connected := connection.stats["reconnects"]):
                    try:
                        assert b"error" not in (await connection.request("inferfleet.infer.quick", data, 3)).data
                    except nats.errors.Error as error:
                        raise InferenceError("NOT_ACCEPTED", str(error)) from None
                await asyncio.wait([future], timeout=0.5)
            if error := future.result().get("error"):
                raise InferenceError(error["code"], error["message"])
            return floats_in(future.result())[0]

        await connection.subscribe(f"{inbox}.*", cb=hear)
        while self.is_running:
            value = self._value()
            await self._record("nats", "cy", "quick", value + 1, send(value))
