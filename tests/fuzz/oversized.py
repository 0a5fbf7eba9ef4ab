"""Requests that would cost far more memory than their size. Run it to see what refusing each one takes."""

import argparse
import asyncio
import json
import re
import tempfile
import time
import zlib
from pathlib import Path

import grpc
import msgpack
from tritonclient.grpc import service_pb2

from support.models import echo_model
from support.processes import Cluster
from support.rpc import channel_to

INFER = "/v2/models/echo/infer"
_LIST = b'{"inputs":[{"name":"FP32","datatype":"FP32","shape":[1,1],"data":['
_MIB = 1 << 20
_NAMED = service_pb2.ModelInferRequest(model_name="echo").SerializeToString()


def _filled(head, unit, size):
    """In pieces, so that the sender needs little memory either."""
    return [head, *[unit * (_MIB // len(unit))] * (size // _MIB)]


def _post(fleet, pieces, path=INFER, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    response = fleet.request("POST", path, iter(pieces), {"Content-Length": sum(map(len, pieces)), **headers})
    return f"{response.status} {response.content.decode()}"


def _gzipped(pieces):
    packer = zlib.compressobj(1, wbits=31)
    return [b"".join([*map(packer.compress, pieces), packer.flush()])]


def _empty_strings(count, size):
    tensor = {"name": "BYTES", "datatype": "BYTES", "shape": [1, count], "parameters": {"binary_data_size": size}}
    head = json.dumps({"inputs": [tensor]}).encode()
    return (_filled(head, b"\0", size),), {"Inference_Header_Content_Length": len(head)}


def _call(fleet, message):
    with channel_to(fleet) as channel:
        try:
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(message, timeout=120)
        except grpc.RpcError as error:
            return f"{error.code().name} {error.details()}"
    return "OK"


def _field(number, content):
    size, head = len(content), [number << 3 | 2]
    while size > 0x7F:
        head, size = [*head, size & 0x7F | 0x80], size >> 7
    return bytes([*head, size]) + content


def _typed(contents):
    return _NAMED + _field(5, _field(5, contents))


def cases(size):
    """By name: the flag that the refusal must name, and what makes the arguments of `send`."""

    def http(head, unit, path=INFER):
        return lambda: (_post, (_filled(head, unit, size), path), {})

    def bomb(head, unit, size):
        return lambda: (_post, (_gzipped(_filled(head, unit, size)),), {"Content_Encoding": "gzip"})

    def rpc(make):
        return lambda: (_call, (make(),), {})

    return {
        "JSON, [[[[": ("--max-nesting", http(_LIST, b"[")),
        "JSON, {},{},": ("--max-fields", http(_LIST, b"{},")),
        "JSON, [],[],": ("--max-values", http(_LIST, b"[],")),
        "JSON, zeros": ("--max-values", http(_LIST, b"0,")),
        "JSON, empty strings": ("--max-values", http(_LIST, b'"",')),
        "JSON, parameters": ("--max-fields", http(b'{"parameters":{', b'"a":1,')),
        "JSON, outputs": ("--max-fields", http(b'{"outputs":[', b'{"name":"y"},')),
        "JSON, generate": ("--max-values", http(b'{"FP32":[', b"0,", "/v2/models/echo/generate")),
        "JSON, OpenAI": ("--max-fields", http(b'{"messages":[', b"{},", "/v1/chat/completions")),
        "JSON, management": ("--max-nesting", http(b"", b'{"a":', "/v2/repository/index")),
        "gzip, zeros": ("--max-values", bomb(_LIST, b"0,", size)),
        "gzip, spaces": ("--max-request-bytes", bomb(_LIST, b" ", 4 * size)),
        "binary, empty strings": ("--max-values", lambda: (_post, *_empty_strings(size // 4, size))),
        "gRPC, empty inputs": ("--max-fields", rpc(lambda: _NAMED + _field(5, b"") * (size // 2))),
        "gRPC, parameters": ("--max-fields", rpc(lambda: _NAMED + _field(4, b"") * (size // 2))),
        "gRPC, zeros": ("--max-values", rpc(lambda: _typed(_field(3, bytes(size))))),
        "gRPC, empty strings": ("--max-values", rpc(lambda: _typed(_field(8, b"") * (size // 2)))),
    }


def nats_cases(reply):
    """Each nearly fills a NATS message."""
    head, size = b"\x83" + msgpack.packb({"id": "r", "reply": reply})[1:] + b"\xa6inputs", 1_000_000
    claim, address = b"\xdd" + size.to_bytes(4), f'"id":"r","reply":"{reply}"'.encode()
    return {
        "msgpack, lengths that lie": head + claim * 200 + bytes(size),
        "msgpack, empty maps": head + claim + b"\x80" * size,
        "msgpack, nesting": head + b"\x91" * size + b"\0",
        "JSON, empty maps": b'{"inputs":[' + b"{}," * (size // 3) + b'{"id":1}],' + address + b"}",
        "JSON, nesting": b'{"a":' + b"[" * (size // 2) + b"]" * (size // 2) + b"," + address + b"}",
    }


def process_of(up, word):
    return next(child for child in up.descendants() if word in child.cmdline())


class Cost:
    """What a process spends while the `with` runs: the growth of its peak memory, in MiB, and seconds."""

    def __init__(self, process):
        self._process, self._folder = process, Path(f"/proc/{process.pid}")

    def _peak(self):
        return int(re.search(r"VmHWM:\s*(\d+)", (self._folder / "status").read_text())[1]) / 1024

    def _now(self):
        return self._peak(), sum(self._process.cpu_times()[:2]), time.monotonic()

    def __enter__(self):
        # This resets the peak.
        (self._folder / "clear_refs").write_text("5")
        self._before = self._now()
        return self

    def __exit__(self, *_):
        self.memory, self.cpu, self.seconds = (b - a for a, b in zip(self._before, self._now(), strict=True))

    def __str__(self):
        return f"{self.memory:6.0f} MiB {self.cpu:6.2f} s of CPU {self.seconds:6.2f} s"


def refusal_of(fleet, gateway, make):
    send, arguments, headers = make()
    with Cost(gateway) as cost:
        refusal = send(fleet, *arguments, **headers)
    return refusal, cost


async def nats_refusal_of(fleet, model, name, verb="infer"):
    async with fleet.producer() as producer:
        link = producer.connection
        answers = await link.subscribe(reply := link.new_inbox())
        data = nats_cases(reply)[name]
        await link.publish(f"inferfleet.{verb}.{model}", data, reply if verb == "call" else "")
        answer = (await answers.next_msg(30)).data
    return json.loads(answer) if name.startswith("JSON") else msgpack.unpackb(answer)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=300, help="of each request")
    size = parser.parse_args().mebibytes * _MIB
    lines = []
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as fleet:
        echo_model(fleet.repository)
        up = fleet.up("--grpc-port", fleet.grpc_port)
        for name, (_, make) in cases(size).items():
            refusal, cost = refusal_of(fleet, process_of(up, "gateway"), make)
            lines.append(f"{name:32} {cost}   {refusal[:110]}")
        for name in nats_cases(""):
            with Cost(process_of(up, "instance")) as cost:
                answer = asyncio.run(nats_refusal_of(fleet, "echo", name))
            lines.append(f"NATS, {name:26} {cost}   {answer['error']['message']}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
