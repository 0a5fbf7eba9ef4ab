"""HTTP/2 and gRPC's framing, in memory: beside python-h2 and hpack, and against frames that break the rules."""

import gzip
import random
import zlib

import h2.connection
import h2.events
import h2.settings
import hpack
import pytest

from inferfleet.gateway.grpc.http2 import frames
from inferfleet.gateway.grpc.http2.allowance import Allowance
from inferfleet.gateway.grpc.http2.connection import MOST_STREAMS, STREAM_WINDOW
from inferfleet.gateway.grpc.http2.frames import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    HEADERS,
    LARGEST,
    PADDED,
    PING,
    RST_STREAM,
    WINDOW_UPDATE,
    frame,
    header_frames,
)
from inferfleet.gateway.grpc.http2.headers import HeaderReader
from inferfleet.gateway.grpc.metadata import seconds_in, trailers_of
from inferfleet.schemas.errors import Code, InferenceError
from support.http2 import (
    GREETING,
    Service,
    Wire,
    endings_in,
    frames_in,
    headers_for,
    message,
    number,
    opening,
    setting,
    whole_call,
)

OPEN = opening()
WAITING = whole_call(method="Wait")
BLOCK = hpack.Encoder().encode(headers_for())
LIMIT = 4 << 20


@pytest.fixture
async def service():
    service = Service(settings={"max_request_bytes": LIMIT})
    yield service
    for link in list(service.listener.connections):
        link.connection_lost(None)
    assert (service.faults, service.claimed_bytes, service.waiting) == ([], 0, set())


class Peer:
    """python-h2, which raises if the server breaks a rule, making calls as the dice say."""

    def __init__(self, dice):
        self.dice, self.h2 = dice, h2.connection.H2Connection()
        self.unsent, self.expected, self.received, self.unacknowledged = {}, {}, {}, []
        self.h2.initiate_connection()

    def open(self):
        dice, stream_id = self.dice, self.h2.get_next_available_stream_id()
        count = dice.choice([None, None, 0, 1, 9])
        sizes = [0, 1, 70, 70, 16_379, 16_380, 70_000] + [STREAM_WINDOW + 9] * (stream_id == 3)
        contents = [dice.randbytes(dice.choice(sizes)) for _ in range(1 if count is None else count)]
        metadata = {"grpc_timeout": f"{dice.randrange(1000, 1004)}S", "grpc_encoding": "gzip"}
        metadata |= {"extra": "\\" * (7500 if stream_id == 5 else dice.choice([0, 0, 200]))}
        priority = {"priority_weight": 5} if stream_id > 15 else {}
        self.h2.send_headers(stream_id, headers_for("Echo" if count is None else "EchoAll", **metadata), **priority)
        packed = [
            message(gzip.compress(c), True) if len(c) < 99 and dice.random() < 0.3 else message(c) for c in contents
        ]
        self.unsent[stream_id], self.expected[stream_id] = b"".join(packed), b"".join(map(message, contents))
        self.received[stream_id] = b""

    def send(self, stream_id):
        padding = self.dice.choice([None, None, None, 0, 255])
        room = min(self.h2.local_flow_control_window(stream_id), self.dice.choice([3, 16_384, 16_384, 16_384]))
        if (room := room - (0 if padding is None else padding + 1)) > 0:
            data, self.unsent[stream_id] = self.unsent[stream_id][:room], self.unsent[stream_id][room:]
            is_last = not self.unsent[stream_id] and (not data or self.dice.random() < 0.7)
            self.h2.send_data(stream_id, data, is_last, padding)
            if is_last:
                del self.unsent[stream_id]

    def meddle(self):
        roll, codes = self.dice.random(), h2.settings.SettingCodes
        if roll < 0.1:
            self.h2.ping(bytes(8))
        elif roll < 0.15:
            self.h2.encoder.header_table_size = self.dice.choice([0, 100, 4096])
        elif roll < 0.2:
            self.h2.update_settings({codes.HEADER_TABLE_SIZE: 0})
        elif roll < 0.23 and self.expected:
            self.h2.reset_stream(stream_id := self.dice.choice(list(self.expected)))
            self.unsent.pop(stream_id, None)
            del self.expected[stream_id]

    def hear(self, data):
        for event in self.h2.receive_data(data):
            assert not isinstance(event, h2.events.StreamReset | h2.events.ConnectionTerminated)
            if isinstance(event, h2.events.DataReceived):
                self.received[event.stream_id] += event.data
                self.unacknowledged.append((event.flow_controlled_length, event.stream_id))
            elif isinstance(event, h2.events.StreamEnded):
                assert self.received[event.stream_id] == self.expected.pop(event.stream_id)
            elif isinstance(event, h2.events.TrailersReceived):
                assert event.headers == [(b"grpc-status", b"0")]
        while self.unacknowledged and self.dice.random() < 0.9:
            self.h2.acknowledge_received_data(*self.unacknowledged.pop(0))


@pytest.mark.parametrize("seed", range(8))
async def test_what_python_h2_sends_comes_back_whatever_the_frames_windows_and_reads(service, seed):
    dice, wire = random.Random(seed), Wire(service)
    peer = Peer(dice)
    peer.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: dice.choice([9000, 65_535, 1 << 22])})
    for step in range(5000):
        if step < 12:
            peer.open()
        elif not peer.expected:
            break
        for stream_id in list(peer.unsent) * 3:
            if stream_id in peer.unsent:
                peer.send(stream_id)
        if step < 30:
            peer.meddle()
        data = peer.h2.data_to_send()
        cuts = sorted(dice.randrange(len(data) + 1) for _ in range(dice.choice([0, 1, 6])))
        peer.hear(await wire.send(*(data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))))
    assert (peer.expected, wire.link.calls, service.claimed_bytes) == ({}, [], 0)


@pytest.mark.parametrize("seed", range(3))
def test_header_blocks_are_read_as_hpack_wrote_them_while_its_table_changes(seed):
    dice, encoder, reader = random.Random(seed), hpack.Encoder(), HeaderReader(lambda fields: fields, 1 << 16)
    remembered = 0
    for _ in range(250):
        if dice.random() < 0.03:
            encoder.header_table_size = dice.choice([0, 300, 4096])
        many = {f"k{number}": "" for number in range(dice.choice([0] * 9 + [80]))}
        given = headers_for(grpc_timeout=f"{dice.randrange(4)}S", **many, long="é" * dice.choice([1] * 20 + [3000]))
        fields = [(name.encode(), value.encode(), name == "te" and seed == 0) for name, value in given]
        block = encoder.encode(fields, huffman=dice.random() < 0.5)
        remembered += block in reader.known
        assert (reader.known.get(block) or reader.read(block)) == {name: value for name, value, _ in fields}
    assert remembered


def with_fields(*more, without=""):
    return opening(1, [field for field in headers_for() if field[0] != without] + [*more])


ENDS_THE_CONNECTION = {
    "a large frame": (frame(DATA, 0, 1, bytes(16_385))[:9], "FRAME_SIZE_ERROR"),
    "data for no stream": (frame(DATA, 0, 0, b"x"), "PROTOCOL_ERROR"),
    "data for an idle stream": (frame(DATA, 0, 9, b"x"), "PROTOCOL_ERROR"),
    "a reset of an idle stream": (number(RST_STREAM, 9, 8), "PROTOCOL_ERROR"),
    "a window for an idle stream": (number(WINDOW_UPDATE, 9, 8), "PROTOCOL_ERROR"),
    "an even stream": (opening(2), "PROTOCOL_ERROR"),
    "a stream id that goes back": (opening(5) + opening(3), "PROTOCOL_ERROR"),
    "too much padding": (OPEN + frame(DATA, PADDED, 1, b"\x02x"), "PROTOCOL_ERROR"),
    "a short priority": (frame(HEADERS, 0x24, 1, b"abc"), "FRAME_SIZE_ERROR"),
    "an interrupted block": (opening(flags=0) + frame(PING, 0, 0, bytes(8)), "PROTOCOL_ERROR"),
    "another stream's continuation": (opening(flags=0) + frame(CONTINUATION, END_HEADERS, 3), "PROTOCOL_ERROR"),
    "a stray continuation": (OPEN + frame(CONTINUATION, END_HEADERS, 1), "PROTOCOL_ERROR"),
    "a push": (OPEN + frame(frames.PUSH_PROMISE, END_HEADERS, 1, bytes(4)), "PROTOCOL_ERROR"),
    "a short ping": (frame(PING, 0, 0, b"x"), "FRAME_SIZE_ERROR"),
    "a ping on a stream": (OPEN + frame(PING, 0, 1, bytes(8)), "PROTOCOL_ERROR"),
    "half a setting": (frame(frames.SETTINGS, 0, 0, b"abc"), "FRAME_SIZE_ERROR"),
    "an acknowledgement with settings": (frame(frames.SETTINGS, 1, 0, bytes(6)), "FRAME_SIZE_ERROR"),
    "a tiny frame size": (setting("MAX_FRAME_SIZE", 1), "PROTOCOL_ERROR"),
    "push set to 2": (setting("ENABLE_PUSH", 2), "PROTOCOL_ERROR"),
    "a huge initial window": (setting("INITIAL_WINDOW_SIZE", 1 << 31), "FLOW_CONTROL_ERROR"),
    "a window of nothing": (number(WINDOW_UPDATE, 0, 0), "PROTOCOL_ERROR"),
    "a huge window": (number(WINDOW_UPDATE, 0, LARGEST), "FLOW_CONTROL_ERROR"),
    "index 0": (frame(HEADERS, END_HEADERS, 1, b"\x80"), "COMPRESSION_ERROR"),
    "an index past the table": (frame(HEADERS, END_HEADERS, 1, b"\xbe"), "COMPRESSION_ERROR"),
    "a cut string": (frame(HEADERS, END_HEADERS, 1, b"\x00\x05ab"), "COMPRESSION_ERROR"),
    "an endless number": (frame(HEADERS, END_HEADERS, 1, b"\xff" * 999), "COMPRESSION_ERROR"),
    "bad Huffman padding": (frame(HEADERS, END_HEADERS, 1, b"\x04\x81\x00"), "COMPRESSION_ERROR"),
    "a larger table": (frame(HEADERS, END_HEADERS, 1, b"\x3f\xe2\x1f"), "COMPRESSION_ERROR"),
    "a late table size": (frame(HEADERS, END_HEADERS, 1, BLOCK + b"\x20"), "COMPRESSION_ERROR"),
    "an endless block": (opening(flags=0) + frame(CONTINUATION, 0, 1, bytes(16_384)) * 9, "--max-header-bytes"),
    "empty continuations": (opening(flags=0) + frame(CONTINUATION, 0, 1) * 10_000, "ENHANCE_YOUR_CALM"),
    "empty data": (OPEN + frame(DATA, 0, 1) * 10_000, "ENHANCE_YOUR_CALM"),
    "pings": (frame(PING, 0, 0, bytes(8)) * 10_000, "ENHANCE_YOUR_CALM"),
    "settings": (frame(frames.SETTINGS, 0, 0) * 500, "ENHANCE_YOUR_CALM"),
}


@pytest.mark.parametrize("name", ENDS_THE_CONNECTION)
async def test_a_broken_rule_ends_the_connection_with_its_reason(service, name):
    wire, (data, reason) = Wire(service), ENDS_THE_CONNECTION[name]
    assert reason in endings_in(await wire.send(GREETING + data))[0] and wire.is_ended


@pytest.mark.parametrize("start", [b"GET / HTTP/1.1\r\n", frames.PREFACE + OPEN])
async def test_a_connection_must_begin_with_the_preface_and_settings(service, start):
    assert endings_in(await Wire(service).send(start))[0].startswith("PROTOCOL_ERROR")


def sent(content, **metadata):
    return opening(1, headers_for(**metadata)) + frame(DATA, END_STREAM, 1, content)


BOMB = zlib.compress(bytes(LIMIT + 1))
ENDS_THE_CALL = {
    "a capital letter": (with_fields(("Big", "x")), "PROTOCOL_ERROR"),
    "a line end in a value": (with_fields(("a", "x\r\nb: y")), "PROTOCOL_ERROR"),
    "a header of HTTP/1": (with_fields(("connection", "close")), "PROTOCOL_ERROR"),
    "another te": (with_fields(("te", "gzip"), without="te"), "PROTOCOL_ERROR"),
    "no path": (with_fields(without=":path"), "PROTOCOL_ERROR"),
    "a late path": (with_fields((":path", "/test/Echo"), without=":path"), "PROTOCOL_ERROR"),
    "two paths": (opening(1, [(":path", "/a"), *headers_for()]), "PROTOCOL_ERROR"),
    "a status": (opening(1, [(":status", "200"), *headers_for()]), "PROTOCOL_ERROR"),
    "data after the end": (WAITING + frame(DATA, 0, 1, b"x"), "STREAM_CLOSED"),
    "a window of nothing": (WAITING + number(WINDOW_UPDATE, 1, 0), "PROTOCOL_ERROR"),
    "a huge window": (WAITING + number(WINDOW_UPDATE, 1, LARGEST), "FLOW_CONTROL_ERROR"),
    "more than the window": (
        opening(1, headers_for("EchoAll")) + frame(DATA, 0, 1, bytes(16_384)) * 65,
        "FLOW_CONTROL_ERROR",
    ),
    "a GET": (opening(1, [(":method", "GET"), *headers_for()[1:]]), "3 this port speaks gRPC"),
    "JSON": (with_fields(("content-type", "application/json"), without="content-type"), "3 this port speaks gRPC"),
    "no such method": (whole_call(method="Nothing"), "12 there is no method '/test/Nothing'"),
    "a bad timeout": (sent(message(), grpc_timeout="soon"), "3 grpc-timeout must be"),
    "a large header": (
        header_frames(1, hpack.Encoder().encode(headers_for(large="x" * 66_000), huffman=False), 0),
        "8 the metadata is over the limit of 65536 bytes (--max-header-bytes)",
    ),
    "one header many times": (opening(1, headers_for() + [("a", "x" * 3000)] * 400), "8 the metadata is over"),
    "a large prefix": (OPEN + frame(DATA, 0, 1, message(size=LIMIT + 1)), "8 the message is over"),
    "much for an open method": (whole_call(1, bytes(1025), "ServerLive"), "8 the message is over"),
    "a bomb": (sent(message(BOMB, True), grpc_encoding="deflate"), "8 the message is over"),
    "broken gzip": (sent(message(b"abcd", True), grpc_encoding="gzip"), "3 the body is not valid gzip"),
    "another encoding": (sent(message(b"abcd", True), grpc_encoding="zstd"), "12 a message is compressed"),
    "a bad flag": (sent(message(b"abcd", 2)), "3 a message must begin with 0"),
    "no message": (opening(flags=END_HEADERS | END_STREAM), "3 this method takes exactly one whole message"),
    "two messages": (sent(message(b"a") * 2), "3 this method takes exactly one whole message"),
    "half a message": (sent(message(b"a", size=2), method="EchoAll"), "3 the call ended in the middle of a message"),
}


@pytest.mark.parametrize("name", ENDS_THE_CALL)
async def test_a_bad_call_fails_alone_with_its_cause(service, name):
    wire, (data, cause) = Wire(service), ENDS_THE_CALL[name]
    endings = endings_in(await wire.send(GREETING + data + whole_call(3)))
    while 1 not in endings:
        # A large message is inflated on another thread.
        endings |= endings_in(await wire.send())
    assert (endings[1][: len(cause)], endings[3], 0 in endings) == (cause, "0", False)


async def test_unknown_frames_priorities_trailers_and_frames_for_closed_streams_are_let_pass(service):
    data = frame(99, 0xFF, 7, b"?") + frame(frames.PRIORITY, 0, 7, bytes(5)) + whole_call(1)
    data += number(WINDOW_UPDATE, 1, 5) + number(RST_STREAM, 1, 8) + frame(DATA, 0, 1, b"late")
    data += opening(3) + frame(DATA, 0, 3, message(b"x")) + opening(3, [("a", "b")], END_HEADERS | END_STREAM)
    assert endings_in(await Wire(service).send(GREETING + data)) == {1: "0", 3: "0"}


def waiting_calls(stream_ids, then=lambda _: b""):
    block = hpack.Encoder().encode([(*field, True) for field in headers_for("Wait")])
    return b"".join(
        frame(HEADERS, END_HEADERS, n, block) + frame(DATA, END_STREAM, n, message()) + then(n) for n in stream_ids
    )


async def test_calls_at_once_are_bounded_and_may_all_be_cancelled_but_not_for_ever(service):
    wire, ids = Wire(service), range(1, 2 * MOST_STREAMS + 2, 2)
    assert endings_in(await wire.send(GREETING + waiting_calls(ids))) == {ids[-1]: "REFUSED_STREAM"}
    assert endings_in(await wire.send(b"".join(number(RST_STREAM, n, 8) for n in ids))) == {}
    assert (service.cancelled, service.waiting) == (MOST_STREAMS, set())
    rapid = waiting_calls(range(10_001, 30_001, 2), lambda n: number(RST_STREAM, n, 8))
    assert endings_in(await wire.send(rapid))[0].startswith("ENHANCE_YOUR_CALM")


PROVOKES_A_RESET = {
    "a window of nothing": lambda n: number(WINDOW_UPDATE, n, 0),
    "a window of nothing, with the reserved bit": lambda n: number(WINDOW_UPDATE, n | 1 << 31, 0),
    "a huge window": lambda n: number(WINDOW_UPDATE, n, LARGEST),
    "data after the end": lambda n: frame(DATA, 0, n, b"x"),
    "headers after the end": lambda n: frame(HEADERS, END_HEADERS | END_STREAM, n),
}


@pytest.mark.parametrize("name", PROVOKES_A_RESET)
async def test_resets_that_a_caller_provokes_count_like_those_that_it_sends(service, name):
    endings = endings_in(
        await Wire(service).send(GREETING + waiting_calls(range(1, 24_000, 2), PROVOKES_A_RESET[name]))
    )
    assert endings[0].startswith("ENHANCE_YOUR_CALM") and MOST_STREAMS < service.cancelled < 10_000


@pytest.mark.parametrize(("pings", "is_ended"), [(0, False), (9000, True)])
async def test_calls_that_fail_before_their_requests_end_count_for_little(service, pings, is_ended):
    block = hpack.Encoder().encode([(*field, True) for field in headers_for("Nothing")])
    calls = b"".join(frame(HEADERS, END_HEADERS, n, block) for n in range(1, 24_000, 2))
    wire = Wire(service)
    written = await wire.send(GREETING + frame(PING, 0, 0, bytes(8)) * pings + calls)
    resets = sum(one.kind == RST_STREAM for one in frames_in(written))
    assert (wire.is_ended, resets < 12_000) == (is_ended, is_ended) and resets > 3000


async def test_streams_may_all_reach_their_deadlines_or_be_cancelled_again_and_again(service):
    wire, fields = Wire(service), headers_for("EchoAll", grpc_timeout="0n")
    block = hpack.Encoder().encode([(*field, True) for field in fields])
    await wire.send(GREETING)
    for first in range(1, 48_000, 16_000):
        late, cancelled = range(first, first + 8000, 2), range(first + 8000, first + 16_000, 2)
        written = await wire.send(b"".join(frame(HEADERS, END_HEADERS, n, block) for n in late))
        assert sum(one.kind == RST_STREAM for one in frames_in(written)) == len(late)
        await wire.send(waiting_calls(cancelled), b"".join(number(RST_STREAM, n, 8) for n in cancelled))
    assert (wire.is_ended, service.cancelled) == (False, 12_000)


def test_an_allowance_is_earned_back_up_to_where_it_began():
    allowance = Allowance()
    whole = allowance.left
    allowance.refill(100.0)
    allowance.spend(whole + 500)
    allowance.refill(101.0)
    assert allowance.left == 500
    allowance.refill(999.0)
    assert allowance.left == whole > 2 * MOST_STREAMS


async def test_a_response_keeps_to_a_window_that_settings_shrink_below_nothing(service):
    async def bytes_after(data):
        return sum(len(one.payload) for one in frames_in(await wire.send(data)) if one.kind == DATA)

    wire = Wire(service)
    assert await bytes_after(GREETING + setting("INITIAL_WINDOW_SIZE", 10) + whole_call(content=bytes(95))) == 10
    assert service.claimed_bytes == 95
    assert await bytes_after(setting("INITIAL_WINDOW_SIZE", 2) + number(WINDOW_UPDATE, 1, 8)) == 0
    assert await bytes_after(number(WINDOW_UPDATE, 1, 1)) == 1
    assert await bytes_after(setting("INITIAL_WINDOW_SIZE", 999)) == 89


async def test_a_caller_who_asks_and_does_not_read_is_not_heard_until_it_does(service):
    wire = Wire(service)
    await wire.send(GREETING)
    wire.link.pause_writing()
    held = await wire.send(frame(PING, 0, 0, bytes(8)) + whole_call())
    assert (wire.is_read, DATA in [one.kind for one in frames_in(held)]) == (False, False)
    wire.link.resume_writing()
    assert (wire.is_read, endings_in(await wire.send())) == (True, {1: "0"})


async def test_bytes_are_claimed_as_they_arrive_and_refused_once_there_is_no_room():
    service = Service(settings={"max_buffered_bytes": 100_000})
    wire, piece = Wire(service), bytes(16_000)
    await wire.send(GREETING, *(opening(n) + frame(DATA, 0, n, message(piece, size=1 << 29)) for n in (1, 3)))
    assert 32_000 < service.claimed_bytes < 48_000
    assert "--max-buffered-bytes" in endings_in(await wire.send(frame(DATA, 0, 3, piece)))[3]
    assert endings_in(await wire.send(whole_call(5), number(RST_STREAM, 1, 8))) == {5: "0"}
    assert service.claimed_bytes == 0
    silent = endings_in(await wire.send(b"".join(opening(n) for n in range(7, 99, 2))))
    assert 20 < len(silent) < 46 and all("--max-buffered-bytes" in cause for cause in silent.values())


@pytest.mark.parametrize(
    ("text", "seconds"), [(b"2H", 7200), (b"3M", 180), (b"250m", 0.25), (b"0n", 0), (b"5", None), (b"-1S", None)]
)
def test_a_timeout_is_a_number_and_a_unit(text, seconds):
    assert seconds_in(text) == seconds


def test_a_status_message_is_percent_encoded():
    fields = hpack.Decoder().decode(trailers_of(InferenceError(Code.NOT_FOUND, " 5% ż\n\ud800")))
    assert fields == [("grpc-status", "5"), ("grpc-message", "5%25 %C5%BC%0A?")]
