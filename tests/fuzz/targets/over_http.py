"""HTTP's framing, headers, queries and bodies."""

import contextlib
import gzip
import zlib
from datetime import date
from urllib.parse import parse_qsl

from fuzz.targets.base import (
    ATTACHED,
    BODIES,
    LIMITS,
    MODEL,
    OUTPUTS,
    REQUEST,
    as_json,
    form_of,
    in_pieces,
    new_exchange,
    refusals,
    target,
    use,
)
from inferfleet.gateway import usage
from inferfleet.gateway.forwarding import Forwarding
from inferfleet.gateway.grpc import codec
from inferfleet.gateway.http import codec as http_codec
from inferfleet.gateway.http import compression
from inferfleet.gateway.http.forms import FormReader, read_form
from inferfleet.gateway.http.inspection import Inspection
from inferfleet.gateway.http.origins import Hosts, refuse_other_sites
from inferfleet.gateway.http.prefer import preferences_in
from inferfleet.gateway.http.routes import find_route
from inferfleet.gateway.http.server.heads import BadRequest, Dechunker, parse_head
from inferfleet.gateway.keys import Keys
from inferfleet.gateway.keys_format import parse_keys
from inferfleet.gateway.openai.batches.fields import page_of
from inferfleet.schemas.wire import messages
from inferfleet.schemas.wire.requests import RequestBody, decode_json
from inferfleet.schemas.wire.traces import parent_in


def decode_http(content, json_length):
    text, attached = http_codec.split_body(content, json_length)
    request = new_exchange().parse(body := decode_json(text, RequestBody, LIMITS), attached)
    return request, http_codec.take_binary_outputs(body, request)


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


@target(b'respond-async, wait=10; a="b,\\"c", background', b"Basic dTprZXk=", b"Bearer key", b"[::1]:80", b"http://a:1")
def caller_header(data):
    """Those that say who calls, and how it wants to be served."""
    text, keys = data.decode("latin-1"), Keys(parse_keys("infer key", {}))
    assert (preferences_in({"prefer": text}).wait or 0) >= 0
    with refusals():
        assert keys.require(text, 1) == keys.require("Bearer key", 1)
    with refusals():
        Hosts("127.0.0.1", ()).require(text)
    with refusals():
        refuse_other_sites({"origin": text, "host": "a:1"})
    forwarded = Forwarding("x-.*", "http", keys).parameters([("x-a", data)], text.strip(" \t"))
    assert "key" not in forwarded.values()
    messages.pack(forwarded)


@target(
    b"/v2/models/a/b/versions/1/infer?first_day=2030-01-02&last_day=2030-02-01&tenant=%C3%A9", b"/v2?limit=1&after=b"
)
def path_and_query(data):
    path, _, query = data.decode("latin-1").partition("?")
    assert (route := find_route(path)) is None or (route.version or 0) < 2**63
    with refusals():
        asked = usage.parse_query(query, date(2030, 3, 1))
        assert asked.first <= asked.last
    with refusals():
        assert len(page_of([{"id": name} for name in "cba"], dict(parse_qsl(query)), 2, 2)["data"]) <= 2


@target(b"multipart/form-data; boundary=b\n" + form_of(a="1\r\n--", b=""), b'multipart/form-data; boundary="b"\n--b--')
def multipart_form(data):
    """The first line is its type. It reads alike whole and in pieces."""
    kind, _, content = data.partition(b"\n")
    with refusals():
        whole, reader = read_form(content, kind.decode("latin-1")), FormReader(kind.decode("latin-1"))
        assert sum(map(len, whole.values())) <= len(content)
        for piece in in_pieces(content):
            reader.feed(piece)
        assert reader.fields == whole
