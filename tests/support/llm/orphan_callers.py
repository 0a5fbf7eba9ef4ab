"""Callers of a text model that can leave. As a program it makes the calls that it reads, so that it can be killed."""

import asyncio
import contextlib
import ctypes
import json
import re
import socket
import struct
import sys
from dataclasses import dataclass

_SO_ATTACH_FILTER = 26


@dataclass
class Order:
    model: str
    # Also its `cache_salt`.
    name: str
    prompt_tokens: int = 3
    max_tokens: int = 300
    stream: bool = False
    timeout: float = 120

    @property
    def sampling(self):
        return {"max_tokens": self.max_tokens, "ignore_eos": True, "cache_salt": self.name}

    @property
    def tensors(self):
        text = {"text_input": "a" * self.prompt_tokens, "sampling_parameters": json.dumps(self.sampling)}
        return {**text, "stream": self.stream}


class Caller:
    """`call` gives the number of tokens generated or an error's message. Cancelling it is a clean close."""

    def __init__(self, port):
        self.port = port
        self.reads = asyncio.Event()
        self.reads.set()

    async def close(self):
        pass


def fall_silent(link):
    """As if its host had gone: a filter of one instruction, "return 0", drops every packet that this socket is sent."""
    program = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    link.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(program)))


class HttpCaller(Caller):
    def __init__(self, port):
        super().__init__(port)
        self.links = []

    async def call(self, order):
        # Large events and a small buffer, since the buffer hides a stall until it is full.
        streaming = {"stream": True, "stream_options": {"include_usage": True}, "logprobs": 20} if order.stream else {}
        body = json.dumps({"model": order.model, "prompt": "a" * order.prompt_tokens, **order.sampling, **streaming})
        head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        head += f"content-length: {len(body)}\r\ninferfleet-timeout-ms: {order.timeout * 1000:.0f}\r\n\r\n"
        loop, received = asyncio.get_running_loop(), b""
        with socket.socket() as link, contextlib.suppress(ConnectionError):
            self.links.append(link)
            link.setblocking(False)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            await loop.sock_connect(link, ("127.0.0.1", self.port))
            await loop.sock_sendall(link, (head + body).encode())
            while await self.reads.wait() and (data := await loop.sock_recv(link, 1 << 16)):
                received += data
        if error := re.search(rb'"message":"([^"]*)', received):
            return error[1].decode()
        tokens = re.search(rb'"completion_tokens":(\d+)', received)
        return int(tokens[1]) if tokens else "the connection closed"


class PythonCaller(Caller):
    def __init__(self, port):
        from inferfleet.client import AsyncClient

        super().__init__(port)
        self._client = AsyncClient(f"nats://127.0.0.1:{port}", connect_timeout=30)

    async def call(self, order):
        from inferfleet.client import InferenceError

        inputs = {name: [value] for name, value in order.tensors.items()}
        try:
            async with contextlib.aclosing(self._client.stream(order.model, inputs, timeout=order.timeout)) as results:
                async for result in results:
                    tokens = result.parameters.get("completion_tokens")
                    await self.reads.wait()
        except InferenceError as error:
            return error.message
        return tokens

    async def close(self):
        await self._client.close()


class PlainCaller(Caller):
    _connecting = None

    async def call(self, order):
        import nats

        self._connecting = self._connecting or asyncio.ensure_future(nats.connect(f"nats://127.0.0.1:{self.port}"))
        link = await asyncio.shield(self._connecting)
        subscription = await link.subscribe(reply := link.new_inbox())
        inputs = [
            {"name": name, "datatype": "BOOL" if name == "stream" else "BYTES", "shape": [1], "data": [value]}
            for name, value in order.tensors.items()
        ]
        body = {"id": order.name, "reply": reply, "inputs": inputs, "parameters": {"timeout": int(order.timeout * 1e6)}}
        await link.request(f"inferfleet.infer.{order.model}", json.dumps(body).encode(), 30)
        try:
            return await self._read(order, subscription)
        except asyncio.CancelledError:
            await link.publish(f"inferfleet.cancel.{order.model}", json.dumps({"reply": reply}).encode())
            raise

    async def _read(self, order, subscription):
        """It stays one acknowledgement behind, so that it can stall while no chunk comes."""
        owed = None
        while True:
            # Python 3.11's wait_for, inside next_msg, swallows a cancel that comes together with a message.
            if asyncio.current_task().cancelling():
                raise asyncio.CancelledError
            if owed and self.reads.is_set():
                await owed.respond(b"wait")
            try:
                message = await subscription.next_msg(0.3)
            except TimeoutError:
                continue
            body = json.loads(message.data)
            assert body["id"] == order.name and ("chunk" in body or "error" in body), "neither an answer nor a chunk"
            if "error" in body or body.get("final"):
                return body["error"]["message"] if "error" in body else body["parameters"]["completion_tokens"]
            if message.reply and self.reads.is_set():
                if owed:
                    await owed.respond(b"")
                owed = message

    async def close(self):
        if self._connecting:
            await (await self._connecting).close()


CALLERS = {"http": HttpCaller, "python": PythonCaller, "plain": PlainCaller}


class CallerProcess:
    """One of those in a process of its own."""

    @classmethod
    async def start(cls, route, port):
        self, pipe = cls(), asyncio.subprocess.PIPE
        self.process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", __file__, route, str(port), stdin=pipe, stdout=pipe
        )
        assert await self.process.stdout.readline() == b"ready\n"
        self.pid, self._outcomes, self._reader = self.process.pid, {}, asyncio.ensure_future(self._read())
        return self

    async def call(self, order):
        self._outcomes[order.name] = asyncio.get_running_loop().create_future()
        self.process.stdin.write(json.dumps(vars(order)).encode() + b"\n")
        return await asyncio.shield(self._outcomes[order.name])

    async def _read(self):
        async for line in self.process.stdout:
            name, outcome = json.loads(line)
            self._outcomes[name].set_result(outcome)

    async def close(self):
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        self.process.stdin.close()
        await self.process.wait()


async def main(route, port):
    async def call(order):
        print(json.dumps([order.name, await caller.call(order)]), flush=True)

    caller, calls = CALLERS[route](int(port)), []
    print("ready", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        calls.append(asyncio.ensure_future(call(Order(**json.loads(line)))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
