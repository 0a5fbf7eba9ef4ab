"""KServe v2 over gRPC: unary calls, and a stream for each request to a decoupled model."""

import codecs
import time
from typing import Any

import grpc

from ...gateway.grpc.messages import pb
from ...runtime.process import host_and_port
from ...schemas.config.model_config import Config
from ...schemas.config.pbtxt import as_json
from ...schemas.wire.messages import Request
from .link import Failure, Served, served_in
from .target import Target

_SERVICE = "/inference.GRPCInferenceService/"
_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


class GrpcLink:
    def __init__(self, target: Target) -> None:
        authority = host_and_port(target.host, target.port)
        self.address = f"{'grpcs' if target.is_tls else 'grpc'}://{authority}"
        # Making the context checks the files, which grpc would only log about.
        if target.tls_context():
            files = (target.ca, target.client_key, target.client_cert)
            pems = [file and file.read_bytes().removeprefix(codecs.BOM_UTF8) for file in files]
            self._channel = grpc.aio.secure_channel(authority, grpc.ssl_channel_credentials(*pems), _OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(authority, _OPTIONS)
        self._name = target.model.encode(errors="replace").decode()
        self._version = "" if target.version is None else str(target.version)
        metadata = (("authorization", f"Bearer {target.api_key}"),) if target.api_key else None
        self._metadata: Any = metadata
        self._timeout = target.timeout
        self._infer = self._channel.unary_unary(_SERVICE + "ModelInfer")
        # On the wire, that is a stream whose caller has said all it has to say.
        self._stream = self._channel.unary_stream(_SERVICE + "ModelStreamInfer")

    async def config(self) -> Config:
        return (await self._ask("ModelConfig"))["config"]

    async def statistics(self) -> list[dict[str, Any]]:
        return (await self._ask("ModelStatistics"))["model_stats"]

    def encode(self, request: Request) -> bytes:
        message = pb.ModelInferRequest(model_name=self._name, model_version=self._version)
        for tensor in request.inputs:
            message.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
            message.raw_input_contents.append(bytes(tensor.data))
        for name in request.outputs:
            message.outputs.add(name=name)
        for name, value in request.parameters.items():
            field = "uint64_param" if type(value) is int and value >= 1 << 63 else _PARAMETER_FIELDS[type(value)]
            setattr(message.parameters[name], field, value)
        return message.SerializeToString()

    async def call(self, encoded: bytes) -> Served:
        call = self._infer(encoded, metadata=self._metadata, timeout=self._timeout)
        try:
            await call
        except grpc.aio.AioRpcError as error:
            raise _failure(error) from None
        trailers: Any = await call.trailing_metadata()
        return served_in(trailers.get("server-timing") or "", trailers.get("inferfleet-batch-size") or "")

    async def stream(self, encoded: bytes) -> Served:
        call = self._stream(encoded, metadata=self._metadata, timeout=self._timeout)
        chunks, first_at, tokens = 0, 0.0, 0
        try:
            async for data in call:
                message = pb.ModelStreamInferResponse.FromString(data)
                if message.error_message:
                    raise Failure("stream", message.error_message)
                if message.infer_response.outputs:
                    chunks, first_at = chunks + 1, first_at or time.perf_counter()
                tokens += message.infer_response.parameters["completion_tokens"].int64_param
        except grpc.aio.AioRpcError as error:
            raise _failure(error) from None
        finally:
            call.cancel()
        return Served(chunks=chunks, first_chunk_at=first_at, tokens=tokens)

    async def close(self) -> None:
        await self._channel.close(None)

    async def _ask(self, method: str) -> dict[str, Any]:
        request = getattr(pb, f"{method}Request")(name=self._name, version=self._version).SerializeToString()
        try:
            data = await self._channel.unary_unary(_SERVICE + method)(request, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            raise _failure(error) from None
        return as_json(getattr(pb, f"{method}Response").FromString(data))


def _failure(error: grpc.aio.AioRpcError) -> Failure:
    return Failure(error.code().name, error.details() or "with no cause given")
