"""Each target takes any bytes, and raises only where a parser has broken a promise. Its seeds are good inputs."""

import asyncio
import contextlib
import gzip
import json
import struct
import zlib
from math import prod
from types import SimpleNamespace

import hpack
import msgpack
import orjson

from inferfleet.gateway.exchange import Exchange
from inferfleet.gateway.extensions import generate
from inferfleet.gateway.extensions.regions import Regions
from inferfleet.gateway.grants import KEYLESS
from inferfleet.gateway.grpc import codec
from inferfleet.gateway.grpc.http2 import frames
from inferfleet.gateway.grpc.http2.headers import HeaderReader
from inferfleet.gateway.grpc.incoming import Incoming
from inferfleet.gateway.grpc.limits import check_protobuf
from inferfleet.gateway.grpc.messages import pb
from inferfleet.gateway.http import codec as http_codec
from inferfleet.gateway.http import compression
from inferfleet.gateway.http.inspection import Inspection
from inferfleet.gateway.http.server.heads import BadRequest, Dechunker, parse_head
from inferfleet.gateway.keys_format import KeysError, parse_keys
from inferfleet.gateway.openai import embeddings, orders, replies, tokens, transcriptions
from inferfleet.gateway.openai.responses.order import parse_response
from inferfleet.gateway.openai.responses.reply import ResponseReply
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.queue import tickets
from inferfleet.runtime.queue.envelope import open_request, refuse_unopened
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.config.queue_policy import NO_POLICY
from inferfleet.schemas.config.rules import check_config
from inferfleet.schemas.errors import InferenceError, LoadError
from inferfleet.schemas.wire import messages, names
from inferfleet.schemas.wire.arrays import from_array, to_array
from inferfleet.schemas.wire.generation import Finish, Progress, Usage, as_inputs, describe_tensors, parse_generation
from inferfleet.schemas.wire.json_limits import JsonLimitChecker
from inferfleet.schemas.wire.limits import UNLIMITED, RequestLimits
from inferfleet.schemas.wire.msgpack_limits import check_msgpack, load_checked
from inferfleet.schemas.wire.packs import parse_pack
from inferfleet.schemas.wire.requests import RequestBody, check_envelope, decode_json, parse_request, request_of
from inferfleet.schemas.wire.tensor import DATATYPES, convert, join_strings, make_tensor, split_strings
from inferfleet.schemas.wire.traces import parent_in
from support import http2

# Low, so that short inputs reach both sides of each.
SETTINGS = Settings(max_tensors=3, max_rank=4, max_elements=1000, max_values=200, max_fields=60, max_nesting=8)
LIMITS = SETTINGS.limits
TARGETS = {}

X = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1.5, 2]}
TEXT = {"name": "t", "datatype": "BYTES", "shape": [2], "data": ["a", 'é"[']}
ATTACHED = {"name": "x", "datatype": "INT16", "shape": [2], "parameters": {"binary_data_size": 4}}
OUTPUTS = [{"name": "y", "parameters": {"binary_data": True}}]
REQUEST = {"id": "r", "reply": "_INBOX.a.1", "inputs": [X, TEXT], "outputs": OUTPUTS, "parameters": {"timeout": 5}}
BODIES = [REQUEST, *({"id": 7, "inputs": [{**X, "datatype": kind, "data": [[1, 0]]}]} for kind in DATATYPES)]
TICKET = {"id": "0123456789abcdef", "holder": "_INBOX.h", "size": 4, "offset": 1, "local": [0, 0]}
CONFIG = b"""name: "m" max_batch_size: 4 # one
input [ { name: "x" data_type: TYPE_FP32 dims: [ -1, 2 ] reshape { shape: [ -1, 2 ] } } ]
output { name: 'y' data_type: TYPE_STRING dims: 1 } parameters { key: "k" value: { string_value: "v" } }
dynamic_batching < preferred_batch_size: [ 2 ] priority_levels: 2 default_priority_level: 1 >
instance_group [ { count: 2 kind: KIND_CPU } ]"""
SEQUENCE_CONFIG = b"""sequence_batching { oldest { max_candidate_sequences: 2 }
control_input { name: "S" control { kind: CONTROL_SEQUENCE_START int32_false_true: [ 0, 1 ] } }
state { input_name: "a" output_name: "b" data_type: TYPE_INT32 dims: 1 } }"""
ENSEMBLE_CONFIG = b"""platform: "ensemble" input { name: "x" data_type: 11 dims: 1 } output { name: "y" data_type: 11
dims: 1 } ensemble_scheduling { step { model_name: "a" model_version: -1 input_map { key: "x" value: "x" }
output_map { key: "y" value: "y" } } }"""
MODEL = parse_config(CONFIG, "")[0]
GENERATOR = parse_config(b'backend: "llm"', "")[0]
describe_tensors(GENERATOR)
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}, "strict": True}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}]},
        {"role": "assistant", "content": None, "reasoning": "r", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "4"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "chat_template_kwargs": {"enable_thinking": False},
}


def as_json(body):
    return json.dumps(body).encode()


def in_both_forms(*bodies):
    return [encode(body) for body in bodies for encode in (msgpack.packb, as_json)]


def target(*seeds):
    def register(function):
        TARGETS[function.__name__], function.seeds = function, seeds
        return function

    return register


@contextlib.contextmanager
def refusals():
    """A refusal is a good end, if it can be sent."""
    try:
        yield
    except InferenceError as error:
        http_codec.error_response(error)
        messages.pack(messages.failure_body("", error))


def recording_bus(sent):
    bus = SimpleNamespace(settings=SETTINGS, max_payload=64, send=lambda *one: sent.append(one), new_inbox=str)
    bus.may_answer = lambda subject: Bus.may_answer(bus, subject)
    return bus


def decode_http(content, json_length):
    text, attached = http_codec.split_body(content, json_length)
    request = new_exchange().parse(body := decode_json(text, RequestBody, LIMITS), attached)
    return request, http_codec.take_binary_outputs(body, request)


def new_exchange():
    core = SimpleNamespace(settings=SETTINGS, regions=Regions(False), tracer=None)
    return Exchange(core, SimpleNamespace(spec=SimpleNamespace(name="m")), KEYLESS)


def use(request):
    """What gateways and instances go on to do with a request that they have accepted."""
    assert len(request.inputs) <= LIMITS.tensors and len(request.outputs) <= LIMITS.tensors
    for tensor in request.inputs:
        assert len(tensor.shape) <= LIMITS.rank and len(tensor.values()) == prod(tensor.shape) <= LIMITS.elements
        assert bytes(from_array(tensor.name, to_array(tensor)).data) == bytes(tensor.data)
    body = {"id": request.id, "inputs": messages.tensors_as_bytes(request.inputs), "parameters": request.parameters}
    again = parse_request(messages.decode(messages.pack(body), UNLIMITED)[0])
    # Not the tensors themselves, since one that came with nulls has a class of its own.
    assert messages.tensors_as_bytes(again.inputs) == body["inputs"]
    return messages.Answer("1", request.inputs, request.parameters, {}, 0)


@target(*in_both_forms(*BODIES, {**REQUEST, "format": 1, "model_name": "m", "model_version": "1"}))
def wire_message(data):
    messages.cancelled_reply(data)
    with refusals():
        body, is_json = messages.decode(data, LIMITS)
        assert NO_POLICY.limits(body.get("parameters"), 1).total > 0
        check_envelope(body, "m", names.Lane(1))
        request = parse_request(body, None, LIMITS)
        outputs = [messages.tensor_as_list(tensor) for tensor in use(request).outputs]
        messages.encode({"id": request.id, "outputs": outputs, "parameters": request.parameters}, is_json)


@target(*in_both_forms(REQUEST, {"more": [[[[[[[[[{"id": 1}]]]]]]]]], **REQUEST}))
def envelope(data):
    bus = recording_bus(sent := [])
    try:
        opened, queued, fault = open_request(data, "_INBOX.", LIMITS)
        with refusals():
            use(request_of(queued, None, LIMITS, queued.tenant)) if not fault else None
        opened.send_failure(bus, InferenceError(messages.Code.INTERNAL, "why"))
    except InferenceError as error:
        refuse_unopened(bus, data, error)
    for subject, answer in sent:
        assert subject.startswith("_INBOX.") and subject.isascii() and not set(subject) & set(" \t\r\n*>")
        assert "error" in messages.decode(answer)[0]


@target(msgpack.packb({"inputs": [X], "pack": ["1 22", ["a", 5], [bytes(16)]]}))
def pack(data):
    with refusals():
        body = messages.decode(data, LIMITS)[0]
        for token, request in parse_pack(body.get("pack"), parse_request(body, None, LIMITS)) or ():
            assert names.is_reply_subject(f"_INBOX.{token}", "_INBOX.")
            use(request)


@target(*in_both_forms(TICKET, {**TICKET, "release": True}))
def ticket(data):
    bus = recording_bus(sent := [])
    bus.settings = Settings(shared_memory=False)
    holder = tickets.TicketHolder(bus)
    ticket_id = holder.hold([b"held bytes"])["id"]
    holder._held[TICKET["id"]] = holder._held.pop(ticket_id)
    holder._serve(SimpleNamespace(data=data, reply="_INBOX.a"))
    assert sent[0][1] in b"held bytes"
    with refusals():
        checked = tickets.check_ticket(bus, messages.decode(data)[0], 1000)
        assert 0 <= checked["size"] <= 1000
        tickets.release_ticket(bus, checked)


@target(*(bytes([number, 2, 1, 2]) + bytes(2 * (kind.size or 4)) for number, kind in enumerate(DATATYPES.values())))
def binary_tensor(data):
    """A byte for the datatype, one for the rank, one for each size, and then the data."""
    kind, rank = data[:2].ljust(2)
    shape = [size if size < 200 else 1 << (size - 192) for size in data[2 : 2 + rank % 6]]
    entry = {"name": "x", "datatype": list(DATATYPES)[kind % len(DATATYPES)], "shape": shape}
    attached = data[2 + rank % 6 :]
    with refusals():
        entry["parameters"] = {"binary_data_size": len(attached)}
        use(parse_request({"inputs": [entry]}, attached, LIMITS))


@target(join_strings(["", "a", b"\0" * 5]))
def bytes_framing(data):
    try:
        strings = split_strings(data)
    except ValueError:
        strings = None
    assert strings is None or join_strings(strings) == data
    for count in {0, 1, 2, 3, len(strings or ())}:
        try:
            make_tensor("x", "BYTES", [count], data)
        except InferenceError:
            assert strings is None or len(strings) != count
        else:
            assert len(strings) == count


@target(*map(as_json, BODIES), as_json({"inputs": [ATTACHED], "outputs": OUTPUTS}) + b"\nabcd", b"\n" + bytes(8))
def http_body(data):
    """Binary data follows the first line break."""
    head, has_binary, attached = data.partition(b"\n")
    with refusals():
        if head:
            length = str(len(head)) if has_binary else None
            request, binary = decode_http(head + attached, length)
            http_codec.encode_answer("m", request.id, use(request), binary, ())
        elif len(attached) < LIMITS.elements:
            use(http_codec.decode_raw_request(attached, MODEL)[0])


@target(b"12.5", b"gzip;q=0.5, deflate", b"00-" + b"a" * 32 + b"-" + b"b" * 16 + b"-01")
def http_header(data):
    text = data.decode("latin-1")
    assert compression.choose_encoding(text) in (None, "gzip", "deflate")
    if parent := parent_in({"traceparent": text, "tracestate": text}):
        assert parent_in(parent.fields) == parent
    for read in (http_codec.parse_timeout, codec.version_in):
        with refusals():
            assert (read(text) or 0) >= 0
    with refusals():
        decode_http(b"{}", text)


@target(
    b"POST /v2/models/a%20b/infer?x=1 HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\nexpect: 100-continue\r\n\r\n{}",
    b"POST http://x/v2 HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n2;a=b\r\n{}\r\n0\r\nlast: 1\r\n\r\n",
    b"GET / HTTP/1.0\r\nconnection: keep-alive, upgrade\r\nupgrade: h2c\r\n\r\n",
)
def http_framing(data):
    text, blank, body = data.lstrip(b"\r\n").partition(b"\r\n\r\n")
    with contextlib.suppress(BadRequest), refusals():
        head = parse_head(text + (blank or b"\r\n\r\n"))
        http_codec.failure(404, head.path)
        assert head.length is None or head.length >= 0
        content = Dechunker().feed(body) if head.length is None else body
        assert len(content) <= len(body)
        Inspection(LIMITS, http_codec.json_length_in(head.headers)).feed(content)


@target(gzip.compress(b"a" * 100, mtime=0), zlib.compress(as_json(REQUEST)))
def compressed_body(data):
    # Either is read under both names.
    bits = 31 if data.startswith(b"\x1f\x8b") else 15
    for encoding in ("gzip", "deflate"):
        with refusals():
            assert b"".join(compression._inflate(data, encoding)) == zlib.decompress(data, bits)


@target(
    as_json({"x": [[1, 2]], "id": "r", "parameters": {"k": 1}}),
    as_json({"prompt": ["a", [1, 2]], "n": 2, "seed": 1, "stop": ["x"], "logprobs": 1, "echo": True, "max_tokens": 3}),
    as_json({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "top_p": 0.5, "stream": True}),
    as_json({"prompt": "a", "temperature": 1, "stream": True, "stream_options": {"include_usage": True}}),
    as_json({"input": ["a", "b"]}),
)
def generation_body(data):
    with refusals():
        body = http_codec.load_object(data, LIMITS)
        with refusals():
            use(parse_request(generate.as_inference(body, MODEL), None, LIMITS))
        with refusals():
            join_strings(embeddings.parse_texts(body))
        for parse, reply in (
            (orders.parse_completion, replies.CompletionReply),
            (orders.parse_chat, replies.ChatReply),
        ):
            with refusals():
                answer(parse(body), reply)


def assert_travels(generation):
    """An instance reads what a gateway has accepted, and reads it alike."""
    try:
        read = parse_generation(messages.Request(inputs := as_inputs(generation)))
    except InferenceError as error:
        raise AssertionError("only the instance refuses it") from error
    assert as_inputs(read) == inputs


def answer(order, reply_type):
    for generation in order.generations:
        assert_travels(generation)
    whole = Progress("a", finish=Finish.STOP, usage=Usage(1, 1, 0))
    orjson.dumps([reply_type("m", order).body([whole]), reply_type("m", order).events(0, whole)])


@target(
    as_json(CHAT),
    as_json({"messages": [{"role": "assistant", "content": "a"}], "continue_final_message": True, "echo": True}),
    as_json(CHAT | {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CALL]}}}),
    as_json(CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}, "logit_bias": {"1": 2}}),
    as_json(CHAT | {"guided_choice": ["a"], "bad_words": ["b"], "prompt_logprobs": 1, "return_token_ids": True}),
)
def chat_body(data):
    with refusals():
        answer(orders.parse_chat(http_codec.load_object(data, LIMITS)), replies.ChatReply)


@target(
    as_json({"input": "a", "instructions": "b", "reasoning": {"effort": "low"}, "include": [], "truncation": "auto"}),
    as_json({"input": "a", "text": {"format": {"type": "json_schema", "schema": {}}}, "max_output_tokens": 5}),
    as_json(
        {
            "input": [
                {"role": "user", "content": [{"type": "input_image", "image_url": "data:,", "detail": "low"}]},
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "r"}]},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
                {"type": "function_call_output", "call_id": "c", "output": "4"},
            ],
            "tools": [{"type": "function", **FUNCTION}],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
        }
    ),
)
def response_body(data):
    with refusals():
        answer(parse_response(http_codec.load_object(data, LIMITS)), ResponseReply)


@target(*map(as_json, (CHAT, {"prompt": "a"}, {"content": "a", "add_special": True}, {"tokens": [1, 2]})))
def tokens_body(data):
    for parse in (tokens.parse_tokenize, tokens.parse_detokenize):
        with refusals():
            assert_travels(parse(http_codec.load_object(data, LIMITS)))


@target(
    as_json(CHAT | {"parameters": {"stop": ["a"], "seed": 1, "stream": True}}),
    as_json({"text_input": "a", "sampling_parameters": '{"seed": 1}', "structured_outputs": {"regex": "a"}}),
    as_json({"messages": [json.dumps(CHAT["messages"])], "chat_parameters": {"tools": []}, "task": "tokenize"}),
)
def generate_options(data):
    with refusals():
        body = generate.as_inference(http_codec.load_object(data, LIMITS), GENERATOR)
        parse_generation(parse_request(body, None, LIMITS))


def _form_seed(**fields):
    part = '--b\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    return "".join([*(part.format(*field) for field in fields.items()), "--b--\r\n"]).encode()


@target(_form_seed(model="m", file="RIFF\0\r\n--", temperature=0.5), _form_seed(priority=1, stream="false"))
def transcription_form(data):
    with refusals():
        transcriptions.read_fields(data, "multipart/form-data; boundary=b")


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


class Pairs(list):
    """A map that keeps its repeated keys."""


def counts_in(value):
    """Values, fields and nesting, as docs/reference/requests.md defines them; and the count of empty lists and maps."""
    if not isinstance(value, list):
        return 0, 0, 0, 0
    is_map = type(value) is Pairs
    inner = [counts_in(item) for entry in value for item in (entry if is_map else [entry])] or [(0, 0, 0, 1)]
    values, fields, nesting, empty = zip(*inner, strict=True)
    return len(value) + sum(values), is_map * (1 + len(value)) + sum(fields), 1 + max(nesting), sum(empty)


def assert_exact(check, **counts):
    check(RequestLimits(**counts))
    for name in (name for name, count in counts.items() if count):
        try:
            check(RequestLimits(**{**counts, name: counts[name] - 1}))
        except InferenceError as error:
            assert f"--max-{name}" in error.message
        else:
            raise AssertionError(f"{name} were counted too low")


@target(as_json(REQUEST), rb'["\\", "\"[", {"\\\"": [[], {}]}]')
def json_counts(data):
    try:
        values, fields, nesting, empty = counts_in(json.loads(data.decode(), object_pairs_hook=Pairs))
    except (ValueError, RecursionError):
        with refusals():
            return JsonLimitChecker(LIMITS).feed(data)
        return None

    def check(limits):
        checker, step = JsonLimitChecker(limits), len(data) % 7 + 1
        for start in range(0, len(data), step):
            checker.feed(data[start : start + step])

    return assert_exact(check, values=values + empty, fields=fields, nesting=nesting)


@target(msgpack.packb(REQUEST), msgpack.packb([*range(-20, 300, 7), 1.5, {1: msgpack.ExtType(1, b"abc")}, b"x" * 40]))
def msgpack_counts(data):
    try:
        value = msgpack.unpackb(data, object_pairs_hook=Pairs, strict_map_key=False, raw=True, ext_hook=lambda *_: 0)
        values, fields, nesting, _ = counts_in(value)
    except (ValueError, RecursionError):
        with refusals(), contextlib.suppress(ValueError, TypeError):
            load_checked(data, LIMITS)
        return
    assert_exact(lambda limits: check_msgpack(data, limits), values=values, fields=fields, nesting=nesting)


@target(b"resnet.v2", "ż *>~2E".encode(), b"m.v1.p2.late")
def subject(data):
    name = data.decode(errors="replace")
    token = names.escape(name)
    assert names.unescape(token) == name and token.isascii() and not set(token) & set(". \t\r\n*>$")
    lane = names.Lane(*struct.unpack("BB", data[:2].ljust(2))) if data[1:2] != b"\0" else names.Lane()
    assert names.split_subject(names.Names().infer(name, lane)) == (name, lane)
    _, lane = names.split_subject(f"inferfleet.infer.{name}")
    assert lane is None or name.endswith(lane.suffix)


@target(b"infer s3cret tenant=a weight=2 models=m,n max_priority=1 max_concurrent=8 rate=0.5 # b\r\nmanage k tenant=a")
def keys_file(data):
    try:
        grants = parse_keys(data.decode(errors="replace"), {})
    except KeysError as error:
        assert "s3cret" not in str(error)
        return
    weights = {grant.tenant: grant.weight for grant in grants.values()}
    assert grants and all(grant.weight == weights[grant.tenant] for grant in grants.values())
    assert all(grant.tenant and 0 < grant.weight < 1e6 and 0 <= grant.rate < 1e6 for grant in grants.values())


@target(CONFIG, CONFIG.decode().encode("utf-16"), SEQUENCE_CONFIG, ENSEMBLE_CONFIG)
def pbtxt(data):
    try:
        config, lines = parse_config(data, "config.pbtxt")
        messages.pack([config, lines])
        check_config(config)
    except LoadError as error:
        str(error).encode()
