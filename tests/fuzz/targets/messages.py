"""Messages on NATS, their tensors and their limits."""

import contextlib
import json
import struct
from types import SimpleNamespace

import msgpack

from fuzz.targets.base import (
    BODIES,
    LIMITS,
    MODEL,
    REQUEST,
    X,
    as_json,
    in_both_forms,
    recording_bus,
    refusals,
    target,
    use,
)
from inferfleet.gateway.grants import Grant, Right
from inferfleet.gateway.nats.key_limits import KeyLimits
from inferfleet.gateway.nats.producers import ProducerForwarder
from inferfleet.runtime.nats.wire import SENDER_HEADER
from inferfleet.runtime.queue import tickets
from inferfleet.runtime.queue.envelope import open_request, refuse_unopened
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.config.queue_policy import NO_POLICY
from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.fleet.catalog import ModelSpec
from inferfleet.schemas.wire import messages, names
from inferfleet.schemas.wire.json_limits import JsonLimitChecker
from inferfleet.schemas.wire.limits import RequestLimits
from inferfleet.schemas.wire.msgpack_limits import check_msgpack, load_checked
from inferfleet.schemas.wire.packs import MOST_MEMBERS, parse_pack, steps_in, tickets_in
from inferfleet.schemas.wire.requests import check_envelope, parse_request, request_of
from inferfleet.schemas.wire.tensor import DATATYPES, join_strings, make_tensor, split_strings

TICKET = {"id": "0123456789abcdef", "holder": "_INBOX.h", "size": 4, "offset": 1, "local": [0, 0]}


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


@target(
    msgpack.packb({"pack": ["1 22", ["a", 5], [bytes(16)], [7, "b"]]}),
    msgpack.packb({"pack": ["1 22", ["a", 5], [[TICKET["id"], [1, 2]], [TICKET["id"], None]]], "ticket": TICKET}),
)
def pack_of_steps_or_tickets(data):
    with refusals():
        body = messages.decode(data, LIMITS)[0]
        members = tickets_in(body.get("pack"), body.get("ticket"))
        members = members or list(zip(*steps_in(body.get("pack")), strict=True))
        assert 0 < len(members) <= MOST_MEMBERS
        assert all(names.is_reply_subject(f"_INBOX.{token}", "_INBOX.") for token, *_ in members)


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


@target(*in_both_forms({**REQUEST, "reply": "_INBOX.producer.u.1", "tenant": "other", "parameters": {"priority": 1}}))
def producer_message(data):
    """What a gateway passes on for a user of the permission set is of that user's tenant, and answered to its inbox."""
    bus, view = (
        recording_bus(sent := []),
        SimpleNamespace(specs={}, require_specs=lambda: {"m": ModelSpec("m", [1], MODEL)}),
    )
    bus.max_payload, bus.names = 4096, names.Names()
    role = SimpleNamespace(bus=bus, view=view, catalog=SimpleNamespace(view=view))
    keys = SimpleNamespace(grant_of_user=lambda user: Grant(Right.INFER, user, max_priority=2))
    forwarder = ProducerForwarder(role, keys, KeyLimits(role), None)
    for verb, hear in (("infer", forwarder._hear_infer), ("cancel", forwarder._hear_cancel)):
        sender = {SENDER_HEADER: '{"user": "u"}'}
        hear(SimpleNamespace(subject=f"inferfleet.unchecked.{verb}.m.p1", reply="", data=data, headers=sender))
    for subject, content, *_ in sent:
        body = messages.decode(content)[0]
        if not subject.startswith("_INBOX.producer.u."):
            assert body["tenant"] == "u" and (body.get("reply") or body["expired"]).startswith("_INBOX.producer.u.")
