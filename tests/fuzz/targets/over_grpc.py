"""gRPC's messages, and HTTP/2."""

import asyncio
import gzip

import hpack

from fuzz.targets.base import (
    LIMITS,
    new_exchange,
    refusals,
    target,
    use,
)
from inferfleet.gateway.grpc import codec, reflection
from inferfleet.gateway.grpc.http2 import frames
from inferfleet.gateway.grpc.http2.headers import HeaderReader
from inferfleet.gateway.grpc.incoming import Incoming
from inferfleet.gateway.grpc.limits import check_protobuf
from inferfleet.gateway.grpc.messages import pb
from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.wire.limits import UNLIMITED
from inferfleet.schemas.wire.requests import RequestBody
from inferfleet.schemas.wire.tensor import convert
from support import http2


def _grpc_seed(**fields):
    return pb.ModelInferRequest(model_name="m", id="r", **fields).SerializeToString()


@target(
    _grpc_seed(inputs=[{"name": "x", "datatype": "FP32", "shape": [1]}], raw_input_contents=[bytes(4)]),
    _grpc_seed(inputs=[{"name": "x", "datatype": "INT8", "shape": [2], "contents": {"int_contents": [1, -1]}}]),
    _grpc_seed(inputs=[{"name": "x", "datatype": "BYTES", "shape": [70], "contents": {"bytes_contents": [b"a"] * 70}}]),
    _grpc_seed(outputs=[{"name": "y"}], parameters={"timeout": {"int64_param": 5}, "k": {"string_param": "v"}}),
)
def grpc_message(data):
    with refusals():
        message = codec.parse(pb.ModelInferRequest, data, UNLIMITED)
        # The count never refuses what protobuf itself reads.
        check_protobuf(message.DESCRIPTOR, data, UNLIMITED)
    with refusals():
        body = codec.body_of(codec.parse(pb.ModelInferRequest, data, LIMITS))
        codec.take_wish_for_empty_final(body)
        request = new_exchange().parse(convert(body, RequestBody))
        codec.encode_answer("m", request.id, use(request))


_RAW_SEED = {"inputs": [{"name": "x", "datatype": "INT8", "shape": [130]}], "raw_input_contents": [bytes(130)]}


@target(*grpc_message.seeds, _grpc_seed(**_RAW_SEED, outputs=[{"name": "y"}], parameters={"k": {"bool_param": True}}))
def grpc_shortcut(data):
    """A request reads as it does through protobuf, whether or not its description is remembered."""

    def outcome_of(read):
        try:
            return read()
        except InferenceError:
            return None

    def through_protobuf():
        message = codec.parse(pb.ModelInferRequest, data, LIMITS)
        wish = codec.take_wish_for_empty_final(body := codec.body_of(message))
        return message.model_name, message.model_version, repr(new_exchange().parse(convert(body, RequestBody))), wish

    def by_shortcut(given=data):
        incoming = Incoming(given, forms, LIMITS)
        request = incoming.take_request(new_exchange())
        return incoming.model, incoming.version, repr(request), incoming.wants_empty_final

    forms = {}
    for seed in grpc_shortcut.seeds:
        outcome_of(lambda seed=seed: by_shortcut(seed))
    if (expected := outcome_of(through_protobuf)) or len(data) <= LIMITS.uncounted_bytes:
        assert outcome_of(by_shortcut) == outcome_of(by_shortcut) == expected


def _blocks_seed(huffman):
    encoder = hpack.Encoder()
    return b"|".join(encoder.encode(http2.headers_for(grpc_timeout=t), huffman) for t in ("1S", "1S", "2S", "1S"))


@target(_blocks_seed(True), _blocks_seed(False), b"\x3f\x20" + _blocks_seed(False))
def header_blocks(data):
    """Blocks with bars between them read as they do through hpack's own decoder."""
    ours, theirs = HeaderReader(lambda fields: fields, 1 << 30), hpack.Decoder(1 << 30)
    for block in data.split(b"|"):
        try:
            expected = dict(theirs.decode(block, raw=True))
        except hpack.HPACKError:
            expected = frames.Violation
        try:
            found = ours.known.get(block) or ours.read(block)
        except frames.Violation:
            assert expected is frames.Violation
            return
        assert found == expected or (found is None and expected is not frames.Violation)


@target(
    http2.whole_call(1) + http2.whole_call(3, method="Wait") + http2.number(frames.RST_STREAM, 3, 8),
    http2.setting("INITIAL_WINDOW_SIZE", 3) + http2.whole_call() + http2.number(frames.WINDOW_UPDATE, 1, 9),
    http2.opening(1, http2.headers_for("EchoAll", grpc_encoding="gzip", grpc_timeout="9S"), flags=0)
    + frames.frame(frames.CONTINUATION, frames.END_HEADERS, 1)
    + frames.frame(frames.DATA, frames.PADDED, 1, b"\x01" + http2.message(gzip.compress(b"ab", mtime=0), True) + b"\0")
    + frames.frame(frames.PING, 0, 0, bytes(8))
    + frames.frame(frames.DATA, frames.END_STREAM, 1, http2.message(b"c")),
)
def grpc_connection(data):
    """Whatever follows the greeting, whole frames come back, and nothing is held once the caller has left."""

    async def converse():
        service = http2.Service(settings={"max_request_bytes": 99, "max_buffered_bytes": 20_000}, max_header_bytes=999)
        del service.listener._rights[b"/test/Fill"]
        wire, step, heard = http2.Wire(service), len(data) % 97 + 9, b""
        for start in range(0, len(data), 4 * step):
            reads = [data[at : at + step] for at in range(start, start + 4 * step, step)]
            heard += await wire.send(*([] if start else [http2.GREETING]), *reads)
        assert b"".join(frames.frame(*one) for one in http2.frames_in(heard)) == heard
        wire.link.connection_lost(None)
        await wire.send()
        assert (service.faults, service.claimed_bytes, service.waiting) == ([], 0, set())
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(converse())


_QUESTIONS = {"list_services": "", "file_containing_symbol": "inference.GRPCInferenceService.ModelInfer"}
_QUESTIONS |= {"file_by_filename": "grpc/health/v1/health.proto", "all_extension_numbers_of_type": "inference.a"}


@target(*(reflection._Request(**{name: value}).SerializeToString() for name, value in _QUESTIONS.items()))
def grpc_reflection(data):
    with refusals():
        reflection._Response(**reflection._answer(codec.parse(reflection._Request, data, LIMITS))).SerializeToString()
