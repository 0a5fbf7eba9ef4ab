"""Closed-loop load over each protocol, with its answers checked. It shares the cores, so it has to be cheap."""

import asyncio
import json
import math
import re
import resource
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import msgpack
import numpy as np
import uvloop

from inferfleet.client import AsyncClient

_PATIENCE_SECONDS = 30


class Load(NamedTuple):
    requests: int
    seconds: float
    cpu_seconds: float
    # Only with one caller.
    latencies: list[float] | None = None


def _program(name, package):
    if not shutil.which(name):
        raise RuntimeError(f"this needs {name}: sudo apt-get install {package}")
    return name


def over_http(server, work, connections, seconds, *, in_turn=False):
    count = math.lcm(len(work.inputs), len(work.models))
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            body, headers = work.http_request(number % len(work.inputs))
            headers |= {"Host": "127.0.0.1", "Content-Length": len(body)}
            lines = [f"POST /v2/models/{work.models[number % len(work.models)]}/infer HTTP/1.1"]
            lines += [f"{name}: {value}" for name, value in headers.items()]
            Path(folder, str(number + 1)).write_bytes("\r\n".join([*lines, "", ""]).encode() + body)
        command = [_program("wrk", "wrk"), "-t1", f"-c{connections}", f"-d{int(seconds) + _PATIENCE_SECONDS}"]
        command += ["-s", Path(__file__).with_suffix(".lua"), server.url, "--", folder, count, seconds, connections]
        command += ["in turn"] * in_turn
        said = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if "finished\t" not in said.stdout:
        raise RuntimeError(f"requests failed or went unanswered:\n{said.stdout}{said.stderr}")
    totals, latencies, *answers = said.stdout.partition("finished\t")[2].splitlines()
    answers = [json.loads(answer) for answer in answers]
    assert len({answer["id"] for answer in answers}) == len(work.inputs), "an id was never answered"
    for answer in sorted(answers, key=lambda answer: answer["outputs"][0]["data"]):
        work.check(answer["id"], answer["outputs"][0]["data"])
    requests, elapsed, cpu = totals.split()
    return Load(int(requests), float(elapsed), float(cpu), list(map(float, latencies.split())))


def in_steps(server, work, connections, seconds):
    """Over HTTP, with at most one step of each sequence in flight."""
    if not work.have_started:
        over_http(server, work, connections, 0)
    return over_http(server, work, connections, seconds, in_turn=True)


def over_grpc(server, work, connections, seconds):
    """h2load reads no answers, so it is held to their size, while one more caller checks the values of its own."""
    import grpc
    from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

    def message(number):
        x = work.inputs[number]
        tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
        request = ModelInferRequest(model_name=work.models[0], inputs=[tensor], raw_input_contents=[x.tobytes()])
        return request.SerializeToString()

    def ask(number):
        answer = call(message(number), timeout=_PATIENCE_SECONDS)
        work.check(number, np.frombuffer(ModelInferResponse.FromString(answer).raw_output_contents[0], np.float32))
        return len(answer)

    address, method = f"127.0.0.1:{server.grpc_port}", "/inference.GRPCInferenceService/ModelInfer"
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel, tempfile.NamedTemporaryFile() as f:
        call = channel.unary_unary(method)
        framed_size = 5 + ask(0)
        Path(f.name).write_bytes(b"\0" + len(message(0)).to_bytes(4) + message(0))
        command = [_program("h2load", "nghttp2-client"), f"-c{connections}", f"-D{seconds * 1000:.0f}ms", "-d", f.name]
        command += ["-H", "content-type: application/grpc", "-H", "te: trailers", f"http://{address}{method}"]
        cpu = -sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as h2load:
            for number in range(1, 9):
                time.sleep(seconds / 10)
                ask(number)
            said = h2load.communicate()[0]
        cpu += sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = re.search(r"(\d+) succeeded, 0 failed, 0 errored.*\((\d+)\) data", said, re.S)
    if not done or not 0 < int(done[1]) * framed_size <= int(done[2]):
        raise RuntimeError(f"requests failed:\n{said}")
    return Load(int(done[1]), seconds, cpu)


def over_nats(server, work, connections, seconds):
    """One plain message for each request, with `connections` in flight, and JetStream's acknowledgements heard."""
    inbox, templates = f"_INBOX.{uuid.uuid4().hex[:12]}", []
    for number, x in enumerate(work.inputs):
        tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tobytes()}
        body = msgpack.packb({"id": f"{number:02}", "reply": f"{inbox}.########", "inputs": [tensor]})
        frame = f"PUB inferfleet.infer.{work.models[0]} {inbox}.stored {len(body)}\r\n".encode() + body + b"\r\n"
        templates.append(frame.replace(b"%", b"%%").replace(b"########", b"%08d"))
    find_answers = re.compile(rb"\xa2id\xa2(\d\d).*?\xa4data\xc4.(.{%d})" % work.answers[0].nbytes, re.S).findall
    with socket.create_connection(("127.0.0.1", server.nats_port), _PATIENCE_SECONDS) as nats:
        nats.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        nats.recv(65536)
        nats.sendall(f'CONNECT {{"verbose":false}}\r\nSUB {inbox}.* 1\r\n'.encode())
        sent, stored, answered, distinct, rest = 0, 0, 0, set(), b""
        started, cpu = time.monotonic(), time.process_time()
        while (is_sending := time.monotonic() - started < seconds) or min(stored, answered) < sent:
            if is_sending and (numbers := range(sent, answered + connections)):
                nats.sendall(b"".join([templates[n % len(templates)] % n for n in numbers]))
                sent = numbers.stop
            messages, rest = _whole_messages(rest + nats.recv(1 << 16))
            if b"error" in messages or b"-ERR" in messages:
                raise RuntimeError(f"requests failed: {messages[:1000]}")
            if b"PING\r\n" in messages:
                nats.sendall(b"PONG\r\n")
            answers = find_answers(messages)
            stored, answered = stored + messages.count(b'"seq":'), answered + len(answers)
            distinct.update(answers)
        load = Load(answered, time.monotonic() - started, time.process_time() - cpu)
    for number, y in distinct:
        work.check(number, np.frombuffer(y, np.float32))
    return load


def _whole_messages(received):
    """Splits after the last message that has come in full."""
    if (start := received.rfind(b"MSG _INBOX.")) < 0:
        return b"", received
    if (line_end := received.find(b"\r\n", start)) > 0:
        end = line_end + 4 + int(received[start:line_end].rpartition(b" ")[2])
        start = end if end <= len(received) else start
    return received[:start], received[start:]


def from_python(server, work, connections, seconds):
    answers = []

    async def call(client, number, until):
        while time.monotonic() < until:
            result = await client.infer(work.models[0], {"x": work.inputs[number]})
            answers.append((number, result["y"].tobytes()))

    async def call_all():
        async with AsyncClient(f"nats://127.0.0.1:{server.nats_port}") as client:
            started, cpu = time.monotonic(), time.process_time()
            await asyncio.gather(*(call(client, n % len(work.inputs), started + seconds) for n in range(connections)))
            return Load(len(answers), time.monotonic() - started, time.process_time() - cpu)

    load = uvloop.run(call_all())
    for number, y in set(answers):
        work.check(number, np.frombuffer(y, np.float32))
    return load
