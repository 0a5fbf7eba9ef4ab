import codecs
import json
import math

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.schemas.config.queue_policy import NO_POLICY
from inferfleet.schemas.errors import Code, InferenceError
from inferfleet.schemas.wire import messages
from inferfleet.schemas.wire.messages import decode, encode, parse_answer
from inferfleet.schemas.wire.names import Lane
from inferfleet.schemas.wire.packs import pack_members, parse_pack
from inferfleet.schemas.wire.requests import check_envelope, parse_request
from inferfleet.schemas.wire.tensor import DATATYPES, Tensor

X = {"name": "x", "datatype": "UINT8", "shape": [2], "data": [1, 2]}
ENCODINGS = {
    "msgpack": msgpack.packb,
    "json": lambda body: json.dumps(body).encode(),
    "json after blank lines": lambda body: b"\r\n " + json.dumps(body).encode(),
    "json with a byte-order mark": lambda body: codecs.BOM_UTF8 + json.dumps(body).encode(),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_request_reads_the_same_in_each_encoding_and_unknown_fields_are_ignored(encoding):
    sent = {"id": "é", "inputs": [X], "outputs": [{"name": "y"}, {"name": "y"}], "parameters": {"k": 1}, "new": [1]}
    body, is_json = decode(ENCODINGS[encoding](sent))
    assert is_json == (encoding != "msgpack")
    assert parse_request(body) == messages.Request([Tensor("x", "UINT8", (2,), b"\1\2")], "é", ("y",), {"k": 1})


def test_null_stands_for_a_field_that_is_left_out():
    assert parse_request({"inputs": [], "id": None, "outputs": None, "parameters": None}) == messages.Request([])


@pytest.mark.parametrize("datatype", DATATYPES)
@pytest.mark.parametrize("form", ["bytes", "list", "attached"])
def test_an_answer_of_each_datatype_survives_each_form(datatype, form):
    size = DATATYPES[datatype].size
    tensor = Tensor("y", datatype, (1, 2), b"\1" * size + bytes(size) if size else b"\2\0\0\0\xc3\xa9\0\0\0\0")
    outputs = {
        "bytes": messages.tensors_as_bytes([tensor]),
        "list": [messages.tensor_as_list(tensor)],
        "attached": [messages.tensor_as_attached(tensor)],
    }
    data = encode({"model_version": "3", "outputs": outputs[form], "served": {"queue_us": 7}}, form != "bytes")
    answer = parse_answer(decode(data)[0], tensor.data if form == "attached" else None)
    assert (answer.outputs, answer.model_version, answer.queue_us) == ([tensor], "3", 7)


def test_json_carries_nan_and_the_infinities_by_name():
    data = messages.dump_json([math.nan, math.inf, -math.inf, None])
    assert data == b"[NaN,Infinity,-Infinity,null]"
    assert repr(messages.load_json(data)) == "[nan, inf, -inf, None]"


def test_bytes_that_json_cannot_hold_point_to_binary_data():
    with pytest.raises(InferenceError, match="ask for binary data"):
        messages.tensor_as_list(Tensor("y", "BYTES", (1,), b"\1\0\0\0\xff"))


@pytest.mark.parametrize("is_json", [False, True])
@pytest.mark.parametrize("code", Code)
def test_a_failure_keeps_its_code_and_is_sendable_whatever_its_message(code, is_json):
    data = encode(messages.failure_body("r", InferenceError(code, "half \ud800" + "x" * 10**5)), is_json)
    with pytest.raises(InferenceError, match=f"{code}: half \\?x"):
        parse_answer(decode(data)[0])
    assert len(data) < 10_000


def test_a_code_from_a_later_release_reads_as_unknown():
    with pytest.raises(InferenceError, match="UNKNOWN: why"):
        parse_answer({"error": {"code": "NEW", "message": "why"}})


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"{",
        b"\x91\x01",
        b"\x80\x80",
        b"\x81\x90\x01",
        b'{"a":"\\ud800"}',
        b'{"a":' + b"[" * 10**5,
        b"\x91" * 10**5,
    ],
    ids=lambda data: repr(data[:12]),
)
def test_a_body_that_is_not_one_map_is_invalid(data):
    with pytest.raises(InferenceError, match="INVALID_ARGUMENT: the body"):
        decode(data)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"inputs": None}, r"Expected `array`, got `null` - at `\$.inputs`"),
        ({"id": True}, r"got `bool` - at `\$.id`"),
        ({"id": 1 << 64}, "'id' must be an integer of 64 bits"),
        ({"inputs": [{**X, "shape": [True]}]}, r"got `bool` - at `\$.inputs\[0\].shape\[0\]`"),
        ({"id": "x" * 2000}, r"length <= 1024 - at `\$.id`"),
        ({"outputs": ["y"]}, r"got `str` - at `\$.outputs\[0\]`"),
        ({"outputs": [{"name": "y", "parameters": {"classification": 3}}]}, "'classification' is not supported"),
        ({"parameters": {"k": [1]}}, "parameter 'k' must be"),
        ({"parameters": {"k": 2**64}}, "parameter 'k' must be"),
        ({"parameters": {"timeout": "5"}}, "'timeout' must be a whole number"),
        ({"parameters": {"priority": -1}}, "'priority' must be a whole number"),
    ],
)
def test_a_wrong_field_is_named(fields, cause):
    with pytest.raises(InferenceError, match=cause):
        parse_request({"inputs": [X], **fields})


@pytest.mark.parametrize(("timeout", "seconds"), [(1_500_000, 1.5), (0, 9), (-1, 9), ("5", 9), (True, 9)])
def test_a_timeout_is_in_microseconds_and_anything_else_means_the_default(timeout, seconds):
    assert NO_POLICY.limits({"timeout": timeout}, 9).total == seconds


@pytest.mark.parametrize(
    ("field", "agrees", "disagrees", "cause"),
    [
        ("format", 1, 2, "UNIMPLEMENTED"),
        ("model_name", "m", "other", "names model 'other'"),
        ("model_version", "2", "3", "add .v<N>"),
        ("model_version", 2, 3, "add .v<N>"),
        ("parameters", {"priority": 1}, {"priority": 2}, "add .p<N>"),
    ],
)
def test_a_body_may_repeat_its_subject_but_not_contradict_it(field, agrees, disagrees, cause):
    check_envelope({field: agrees}, "m", Lane(2, 1))
    with pytest.raises(InferenceError, match=cause):
        check_envelope({field: disagrees}, "m", Lane(2, 1))


def test_the_members_of_a_pack_share_the_form_of_its_first_request():
    requests = [messages.Request([Tensor("x", "UINT8", (2,), bytes([n, n]))], n, ("y",)) for n in range(3)]
    members = msgpack.unpackb(msgpack.packb(pack_members(["7", "8", "9"], requests)))
    assert parse_pack(members, requests[0]) == list(zip("789", requests, strict=True))


@pytest.mark.parametrize(
    "members",
    [["7", ["b"], [b"3"]], ["7", ["b"], []], ["7.>", ["b"], [b"34"]], ["7 8", ["b"], [b"34"]], ["7", [[]], [b"34"]], 7],
)
def test_a_pack_with_a_member_of_another_form_is_no_pack(members):
    assert parse_pack(members, parse_request({"inputs": [X]})) is None


def test_a_cancel_names_a_reply_or_nothing():
    bodies = [msgpack.packb({"reply": "_INBOX.a"}), b'{"reply": "_INBOX.a"}', b'{"reply": 1}', b"\xc1"]
    assert [messages.cancelled_reply(data) for data in bodies] == ["_INBOX.a", "_INBOX.a", None, None]


def read_or_refuse(data):
    """The bytes that would go back to the sender, as far as the message alone decides them."""
    body, is_json = {}, False
    try:
        body, is_json = decode(data)
        assert NO_POLICY.limits(body.get("parameters"), 1).total > 0
        request = parse_request(body)
        check_envelope(body, "m", Lane())
        parse_pack(body.get("pack"), request)
    except InferenceError as error:
        return encode(messages.failure_body(messages.id_of(body), error), is_json)
    outputs = [messages.tensor_as_attached(tensor) for tensor in request.inputs]
    return encode({"id": request.id, "outputs": outputs, "parameters": request.parameters}, is_json)


FIELDS = ["id", "inputs", "outputs", "parameters", "format", "model_name", "model_version", "pack"]
keys = st.sampled_from([*X, "parameters", "timeout", "priority", "binary_data_size"])
garbage = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)


@given(st.sampled_from(FIELDS + list(X)), garbage, st.sampled_from(["msgpack", "json"]))
def test_garbage_in_any_field_gets_an_answer_and_no_other_exception(field, value, encoding):
    body = {"inputs": [{**X, field: value}]} if field in X else {"inputs": [X], field: value}
    assert decode(read_or_refuse(ENCODINGS[encoding](body)))[0].keys() & {"error", "outputs"}


@given(st.sampled_from(list(ENCODINGS)), st.integers(0, 100), st.integers(0, 3), st.binary(max_size=4))
def test_damaged_bytes_get_an_answer_and_no_other_exception(encoding, at, removed, inserted):
    data = ENCODINGS[encoding]({"id": "r", "inputs": [X], "parameters": {"timeout": 5}})
    assert decode(read_or_refuse(data[:at] + inserted + data[at + removed :]))[0].keys() & {"error", "outputs"}


@pytest.mark.parametrize("number", [2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 10**30])
def test_a_whole_number_reads_alike_with_a_byte_order_mark_and_without(number):
    assert repr(messages.load_json(b"\xef\xbb\xbf[%d]" % number)) == repr(messages.load_json(b"[%d]" % number))


def test_a_whole_number_that_no_float_holds_is_refused():
    with pytest.raises(InferenceError, match="too large"):
        messages.load_json(b"[%d]" % 10**400)
