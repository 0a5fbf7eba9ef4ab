"""The short way through nats-py, against a real broker."""

import ast
import asyncio
import inspect
import random
import re
from pathlib import Path

import nats.aio.client
import nats.aio.transport
import nats.protocol.parser
import pytest
import uvloop

from inferfleet.runtime.nats import wire
from inferfleet.runtime.nats.bus import BROKER_ERRORS, Bus
from inferfleet.runtime.settings import Settings
from support.waiting import until


@pytest.fixture(scope="module")
def nats_url(shared_cluster):
    shared_cluster.nats()
    return shared_cluster.nats_url


@pytest.fixture
async def bus(nats_url):
    await (bus := Bus(Settings(nats_url), "test")).connect()
    yield bus
    await bus.close()


@pytest.mark.parametrize("seed", range(5))
async def test_messages_arrive_whole_and_in_order_however_their_bytes_are_cut(bus, seed):
    chance, heard = random.Random(seed), []
    reader = bus._client._transport._io_reader
    feed = reader.feed_data

    def feed_in_pieces(data):
        while data:
            size = chance.choice([1, 2, 9, 100, 70_000])
            feed(data[:size])
            data = data[size:]

    reader.feed_data = feed_in_pieces
    await bus.subscribe("a.*", lambda m: heard.append((m.subject, m.data, m.reply, m.headers)))
    await bus.subscribe("echo", lambda m: bus.send(m.reply, m.data))
    bodies = [b"", b"\r\n", b"MSG a.b 1 3\r\nxyz\r\nPING\r\n", chance.randbytes(300_000)]
    options = (["a.b", "a.é", "a.\x0b"], bodies, ["", "12", "r.\x0c"], [None, {"k": "v"}])
    sent = [tuple(map(chance.choice, options)) for _ in range(60)]
    for message in sent:
        assert bus.send(*message)
    await bus.flush()
    assert heard == sent
    assert [(await bus.request("echo", body)).data for body in bodies] == bodies


async def test_a_handler_that_raises_costs_only_its_own_message(bus):
    heard = []
    await bus.subscribe("numbers", lambda message: heard.append(int(message.data)))
    for data in (b"1", b"two", b"3"):
        bus.send("numbers", data)
    await until(lambda: heard == [1, 3] and isinstance(bus.last_error, ValueError))


async def test_messages_that_arrive_together_are_handled_together_and_never_overtake_another_subscription(bus):
    heard = []
    await bus.subscribe_to_runs("runs", lambda run: heard.append([message.data for message in run]))
    await bus.subscribe("single", lambda message: heard.append(message.data))
    reader, received = bus._client._transport._io_reader, bytearray()
    feed, reader.feed_data = reader.feed_data, received.extend
    bus.send_all([("runs", b"1"), ("runs", b""), ("single", b"3"), ("runs", b"last")])
    await until(lambda: received.endswith(b"last\r\n"))
    reader.feed_data = feed
    feed(bytes(received))
    assert heard == [[b"1", b""], b"3", [b"last"]]


# By the expression in wire.py that holds them, the private names that it reads, replaces or overrides.
PRIVATE_NAMES = {
    "self": "_nuid _status _max_payload _pending _pending_data_size _transport _subs _error_cb _process_op_err "
    "_send_ping _process_connect_init _process_err _build_message _process_headers _process_msg _sid "
    "_send_command _flush_queue _flush_pending",
    "transport": "_io_reader _io_writer",
}
# Those of asyncio's streams, and wire.py's own.
OTHER_NAMES = "_buffer _protocol _over_ssl _is_direct _write_is_due _call_soon _write _wire _pass_on _parts _missing"
OTHER_NAMES += " _taps _command _write_soon _deliver"


def test_nats_py_still_has_every_private_name_that_we_use():
    tree = ast.parse(inspect.getsource(wire))
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)} | vars(wire.Wire).keys()
    used = {name for name in used if re.match("_[a-z]", name)} - set(OTHER_NAMES.split())
    assert used == set(" ".join(PRIVATE_NAMES.values()).split()), "list what wire.py uses in PRIVATE_NAMES"
    for holder, plain in (("self", nats.aio.client.Client()), ("transport", nats.aio.transport.TcpTransport())):
        gone = [name for name in PRIVATE_NAMES[holder].split() if not hasattr(plain, name)]
        assert not gone, f"this nats-py's {type(plain).__name__} has no {gone}, which runtime/nats/wire.py relies on"


@pytest.mark.parametrize(
    "method", [name for name in PRIVATE_NAMES["self"].split() if inspect.isfunction(vars(wire.Wire).get(name))]
)
def test_nats_py_still_calls_what_we_override_in_the_same_way(method):
    ours, theirs = getattr(wire.Wire, method), getattr(nats.aio.client.Client, method)
    callers = inspect.getsource(nats.aio.client.Client) + inspect.getsource(nats.protocol.parser)
    assert f".{method}(" in callers, "nats-py no longer calls it"
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)
    assert inspect.iscoroutinefunction(ours) == inspect.iscoroutinefunction(theirs)


def test_only_the_wire_reaches_into_nats_py():
    """The bus holds the only connection, so nothing else could."""
    source = Path(wire.__file__).with_name("bus.py").read_text()
    assert not re.findall(r"(?:_client|subscription|message)\._\w+", source)


def test_a_flush_on_a_connection_that_has_just_closed_fails_as_the_broker_does(nats_url):
    async def flush_after_closing():
        await (bus := Bus(Settings(nats_url), "test")).connect()
        bus._client._transport._io_writer.transport.abort()
        # The transport has now closed, and nats-py's reader has yet to hear of it.
        await asyncio.sleep(0)
        with pytest.raises(BROKER_ERRORS):
            await bus._client.flush(0.2)
        await bus.close()

    uvloop.run(flush_after_closing())
