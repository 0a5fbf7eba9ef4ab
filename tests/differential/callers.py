"""Calls one server through tritonclient, and turns what comes back into plain values that can be compared."""

import asyncio
import json
import queue
from dataclasses import dataclass, field

import numpy as np
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from google.protobuf.json_format import MessageToDict
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support.callers import Endpoints
from support.waiting import PATIENCE

LIBRARIES = {
    "http": tritonclient.http,
    "grpc": tritonclient.grpc,
    "http.aio": tritonclient.http.aio,
    "grpc.aio": tritonclient.grpc.aio,
}


@dataclass
class Failure:
    """Two are equal when their status is. Tests name the words that both messages must hold."""

    status: str
    message: str = field(compare=False)

    @classmethod
    def of(cls, error):
        return cls(str(error.status()).removeprefix("StatusCode."), error.message())


class Caller:
    def __init__(self, protocol, http_port, grpc_port, metrics_port):
        self.protocol, self.library, self.is_grpc = protocol, LIBRARIES[protocol], protocol.startswith("grpc")
        self.address = f"127.0.0.1:{grpc_port if self.is_grpc else http_port}"
        self.plain_http = Endpoints(http_port, metrics_port, 0)

    def call(self, method, *arguments, **options):
        """A method of the client, on a new connection. A protobuf message comes back as a dict."""

        async def call_async():
            async with self.library.InferenceServerClient(self.address) as client:
                return await getattr(client, method)(*arguments, **options)

        if self.protocol.endswith("aio"):
            result = asyncio.run(call_async())
        else:
            with self.library.InferenceServerClient(self.address) as client:
                result = getattr(client, method)(*arguments, **options)
        return MessageToDict(result, preserving_proto_field_name=True) if hasattr(result, "DESCRIPTOR") else result

    def inputs(self, arrays, **encoding):
        return [
            self.library.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
                array, **encoding
            )
            for name, array in arrays.items()
        ]

    def outputs(self, *names, **options):
        return [self.library.InferRequestedOutput(name, **options) for name in names]

    def infer(self, model, inputs, **options):
        """`inputs` is arrays by name, or the client's own inputs."""
        return plain(self.call("infer", model, self.inputs(inputs) if isinstance(inputs, dict) else inputs, **options))

    def probe(self, name, **options):
        """What a method of models/probe.py saw."""
        answer = self.infer("probe", {"name": strings(name)}, **options)
        return json.loads(answer["outputs"]["json"]["values"][0])

    def post(self, path, body):
        """For what the client cannot send. An event stream comes back as a list."""
        response = self.plain_http.request("POST", path, body)
        if response.status != 200:
            raise InferenceServerException(response.json["error"], str(response.status))
        if not response.headers.get("Content-Type", "").startswith("text/event-stream"):
            return response.json
        return [json.loads(event.removeprefix("data: ")) for event in response.content.decode().split("\n\n") if event]

    def stream(self, *requests, marks=True, headers=None):
        """Sends (model, arrays, options) on one gRPC stream, closes it, and returns all that comes back."""
        sent = [{"model_name": model, "inputs": self.inputs(arrays), **options} for model, arrays, options in requests]
        if self.protocol.endswith("aio"):
            pairs = asyncio.run(asyncio.wait_for(self._stream_async(sent, headers), PATIENCE))
        else:
            pairs = self._stream(sent, marks, headers)
        return [Failure.of(error) if error else plain(result) for result, error in pairs]

    def _stream(self, sent, marks, headers):
        heard = queue.SimpleQueue()
        with self.library.InferenceServerClient(self.address) as client:
            client.start_stream(lambda result, error: heard.put((result, error)), PATIENCE, headers)
            for request in sent:
                client.async_stream_infer(**request, enable_empty_final_response=marks)
            client.stop_stream()
        return [heard.get() for _ in range(heard.qsize())]

    async def _stream_async(self, sent, headers):
        async def requests():
            for request in sent:
                yield request

        async with self.library.InferenceServerClient(self.address) as client:
            return [pair async for pair in client.stream_infer(requests(), headers=headers)]


def plain(result, in_shared_memory=()):
    response = result.get_response()
    if not isinstance(response, dict):
        response = MessageToDict(response, preserving_proto_field_name=True)
        response["parameters"] = {name: next(iter(v.values())) for name, v in response.get("parameters", {}).items()}
    outputs = {}
    for output in response.get("outputs", ()):
        values = None if output["name"] in in_shared_memory else result.as_numpy(output["name"]).tolist()
        outputs[output["name"]] = {
            "datatype": output["datatype"],
            "shape": list(map(int, output.get("shape", ()))),
            "values": values,
        }
    return {
        "model": (response.get("model_name"), response.get("model_version")),
        "id": response.get("id", ""),
        "parameters": {
            name: value
            for name, value in response.get("parameters", {}).items()
            # Outside a sequence, Triton's ensembles answer with a sequence_id of 0 and both flags false.
            if not name.startswith("sequence_") or str(response["parameters"].get("sequence_id")) != "0"
        },
        "outputs": outputs,
    }


def comparable(config):
    """Without what test_differences.py compares, and a field that is newer than Triton 2.51."""
    config = config.get("config", config)
    if "ensemble_scheduling" in config:
        config.pop("instance_group", None)
        config["ensemble_scheduling"].pop("max_inflight_requests", None)
    for side in ("input", "output"):
        config.get("optimization", {}).get(f"{side}_pinned_memory", {}).pop("enable", None)
    return config


def strings(*texts):
    return np.array([text.encode() for text in texts], object)


def ints(*rows):
    return np.array(rows, np.int32)


def values(answer, name):
    return answer["outputs"][name]["values"]


class Pair:
    """Each method takes a function of a `Caller`, and runs it on both servers."""

    def __init__(self, triton, inferfleet):
        self.triton, self.inferfleet, self.is_grpc = triton, inferfleet, triton.is_grpc

    def outcomes(self, calls):
        """Triton's, then inferfleet's."""

        def outcome(caller):
            try:
                return calls(caller)
            except InferenceServerException as error:
                return Failure.of(error)

        return outcome(self.triton), outcome(self.inferfleet)

    def agree(self, calls):
        theirs, ours = self.outcomes(calls)
        assert not isinstance(theirs, Failure), theirs
        assert ours == theirs
        return ours

    def differ(self, calls, in_triton, here):
        """Both fail, each with its own status."""
        assert self.outcomes(calls) == (Failure(in_triton, ""), Failure(here, ""))

    def refuse(self, calls, *phrases):
        """Both fail with one status, and both messages hold the phrases."""
        theirs, ours = self.outcomes(calls)
        assert isinstance(theirs, Failure) and all(phrase in theirs.message for phrase in phrases), theirs
        assert ours == theirs and all(phrase in ours.message for phrase in phrases), (ours, theirs)
        return ours
