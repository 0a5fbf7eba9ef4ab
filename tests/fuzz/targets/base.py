"""What the targets share."""

import contextlib
import json
import tempfile
from importlib.util import find_spec
from math import prod
from pathlib import Path
from types import SimpleNamespace

import msgpack

from inferfleet.gateway.exchange import Exchange
from inferfleet.gateway.extensions.regions import Regions
from inferfleet.gateway.grants import KEYLESS
from inferfleet.gateway.http import codec as http_codec
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.config.rules import check_config
from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.wire import messages
from inferfleet.schemas.wire.arrays import from_array, to_array
from inferfleet.schemas.wire.limits import UNLIMITED
from inferfleet.schemas.wire.requests import parse_request
from inferfleet.schemas.wire.tensor import DATATYPES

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
CONFIG = b"""name: "m" max_batch_size: 4 # one
input [ { name: "x" data_type: TYPE_FP32 dims: [ -1, 2 ] reshape { shape: [ -1, 2 ] } } ]
output { name: 'y' data_type: TYPE_STRING dims: 1 } parameters { key: "k" value: { string_value: "v" } }
dynamic_batching < preferred_batch_size: [ 2 ] priority_levels: 2 default_priority_level: 1 >
instance_group [ { count: 2 kind: KIND_CPU } ]"""
MODEL = parse_config(CONFIG, "")[0]


def as_json(body):
    return json.dumps(body).encode()


def in_both_forms(*bodies):
    return [encode(body) for body in bodies for encode in (msgpack.packb, as_json)]


def target(*seeds, needs=""):
    """Where it `needs` a package beyond requirements-dev.txt, its seeds are functions that make them."""
    if needs:
        seeds = [make() for make in seeds] if find_spec(needs) else []

    def register(function):
        TARGETS[function.__name__], function.seeds, function.needs = function, seeds, needs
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


@contextlib.contextmanager
def folder_with(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        yield Path(folder)


def config_of(text):
    config = parse_config(text.encode(), "")[0]
    check_config(config)
    return config


def form_of(**fields):
    part = '--b\r\nContent-Disposition: form-data; name="{0}"; filename="{0}"\r\n\r\n{1}\r\n'
    return "".join([*(part.format(*field) for field in fields.items()), "--b--\r\n"]).encode()


def in_pieces(data):
    step = len(data) % 7 + 1
    return [data[start : start + step] for start in range(0, len(data), step)]
