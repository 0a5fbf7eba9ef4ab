"""Calls a fleet over gRPC with bare messages, where tritonclient would hide what is sent or received."""

import contextlib
import queue

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from support.callers import Endpoints
from support.ports import free_port
from support.waiting import PATIENCE, wait_until

_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def message_of(model="puppet", value=1.0, id="", width=1, **parameters):
    """A request with one row of `x`."""
    return service_pb2.ModelInferRequest(
        model_name=model,
        id=id,
        inputs=[{"name": "x", "datatype": "FP32", "shape": [1, width]}],
        raw_input_contents=[np.full(width, value, np.float32).tobytes()],
        parameters={name: {_FIELDS[type(given)]: given} for name, given in parameters.items()},
    )


def first_value(response):
    return float(np.frombuffer(response.raw_output_contents[0], np.float32)[0])


def is_final(message):
    return message.infer_response.parameters["triton_final_response"].bool_param


def channel_to(fleet, *options):
    limits = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    return grpc.insecure_channel(fleet.grpc_address, [*limits, ("grpc.use_local_subchannel_pool", 1), *options])


@contextlib.contextmanager
def stub_for(fleet, *options):
    with channel_to(fleet, *options) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def reflection_of(channel, version="v1"):
    """The reflection service's only method, which takes and gives encoded messages."""
    return channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")


def about_symbol(name):
    """A ServerReflectionRequest with `file_containing_symbol`."""
    return b"\x22%c%b" % (len(name), name.encode())


class ExtraGateway(Endpoints):
    """Another gateway in a running fleet."""

    def __init__(self, fleet, *flags):
        super().__init__(free_port(), 0, fleet.nats_port, free_port())
        ports = ["--http-port", self.http_port, "--grpc-port", self.grpc_port, "--metrics-port", 0]
        self.process = fleet.role("gateway", *ports, *flags)
        wait_until(self.is_ready)


class OpenStream:
    """A ModelStreamInfer call that a test writes to as it goes."""

    def __init__(self, stub, **options):
        self._outgoing = queue.SimpleQueue()
        self.call = stub.ModelStreamInfer(iter(self._outgoing.get, None), **{"timeout": 2 * PATIENCE, **options})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call.cancel()
        self._outgoing.put(None)

    def send(self, *messages):
        for message in messages:
            self._outgoing.put(message)

    def read(self):
        return next(self.call)

    def finish(self):
        """Every response that is still to come."""
        self._outgoing.put(None)
        return list(self.call)
