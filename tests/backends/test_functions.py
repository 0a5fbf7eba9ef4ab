"""Plain functions, served by --model."""

import asyncio
import base64
import json

import msgspec
import numpy as np
import pytest
from openapi_spec_validator import validate

from inferfleet.runtime.process import StartError
from inferfleet.runtime.storage.named import open_named
from support.models import Puppet, write_model
from support.waiting import until, wait_until

APP = """
from __future__ import annotations
import asyncio, functools, os, time
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
import numpy as np
from numpy.typing import NDArray
from rates import RATE

HERE = Path(__file__).parent

def price(rooms: int, town: str = "Ely", extras: list[str] = ["roof"]) -> dict[str, float]:
    if rooms < 0:
        raise ValueError("rooms cannot be negative")
    return {town: RATE * len(extras) / (1 / rooms)}

@functools.lru_cache
def cached(n: int = 1):
    return n + 1

async def arrays(x: NDArray[np.int8], blob: bytes, y: np.ndarray | None = None):
    return {"x": x + 1, "dtype": str(x.dtype), "blob": blob[::-1], "y": y, "sum": x.sum()}

@dataclass
class House:
    rooms: int

class Valuer:
    max_batch_size = 8

    def __init__(self):
        self.born = time.time()

    def __call__(self, houses: list[House]) -> list[list[float]]:
        while houses[0].rooms == 0 and not (HERE / "go").exists():
            (HERE / "waiting").touch()
            time.sleep(0.01)
        if any(house.rooms == 13 for house in houses):
            raise ValueError("unlucky")
        return [[house.rooms, len(houses), self.born] for house in houses]

def count(to: int, fail_at: int = -1):
    try:
        for n in range(to):
            yield {"n": n // (n != fail_at)}
    finally:
        (HERE / f"closed-{to}").touch()

async def ticks(to: int, pause: float = 0):
    try:
        for n in range(to):
            yield n
            await asyncio.sleep(pause)
    finally:
        (HERE / f"ticked-{to}").touch()

def exact(d: Decimal, n: int, most: float = float("inf")) -> NotImported:
    return [d, n]

def lengths(texts: list[str]):
    return {"a": 1} if "table" in texts else np.array([len(text) for text in texts])
lengths.max_batch_size = 4

half = functools.partial(price, town="Half")

def joined(generate):
    return functools.wraps(generate)(lambda **given: "".join(generate(**given)))

@joined
def words(word: str):
    yield from (word, word)

def nameless(*args, **options): ...

def opaque(file: Path): ...
"""
SERVED = ("price", "cached", "arrays", "Valuer", "count", "ticks", "opaque", "absent")
SERVED += ("exact", "lengths", "half", "words", "nameless")


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.app = fleet.folder / "my app"
    fleet.app.mkdir()
    (fleet.app / "app.py").write_text(APP, "utf-8-sig", newline="\r\n")
    (fleet.app / "rates.py").write_text("RATE = 10")
    write_model(fleet.repository, "twice", 'backend: "function"', {"app.py": "def twice(n: int): return 2 * n"})
    Puppet(fleet.repository)
    package = {
        "__init__.py": "",
        "rates.py": "RATE = 10",
        "api.py": "from .rates import RATE\ndef member(): return RATE",
    }
    write_model(fleet.folder, "project", None, package, ["shop"])
    fleet.up("--model=project/shop/api.py:member", *(f"--model=my app/app.py:{name}" for name in SERVED))
    return fleet


def predict(fleet, model, body):
    return fleet.request("POST", f"/v2/models/{model}/predict", body)


@pytest.mark.parametrize(
    ("model", "body", "result"),
    [
        ("price", {"rooms": 2}, {"Ely": 20}),
        ("price", {"rooms": 2, "town": "Łódź", "extras": []}, {"Łódź": 0}),
        ("cached", None, 2),
        (
            "exact",
            '\ufeff{"d": 12345678901234567.89, "n": 18446744073709551617}'.encode(),
            ["12345678901234567.89", 2**64 + 1],
        ),
        ("lengths", '"four"', 4),
        ("half", {"rooms": 1}, {"Half": 10}),
        ("member", {}, 10),
        ("twice", {"n": 4}, 8),
        (
            "arrays",
            {"x": [[1, 2]], "blob": base64.b64encode(b"\0\xff").decode(), "y": [0.5]},
            {"x": [[2, 3]], "dtype": "int8", "blob": base64.b64encode(b"\xff\0").decode(), "y": [0.5], "sum": 3},
        ),
    ],
)
def test_a_function_gets_its_arguments_and_gives_its_result(fleet, model, body, result):
    response = predict(fleet, model, body)
    assert (response.status, response.json) == (200, result)


@pytest.mark.parametrize(
    ("model", "body", "status", "cause"),
    [
        ("price", {}, 400, "`rooms`"),
        ("price", {"rooms": "2"}, 400, "$.rooms"),
        ("price", {"rooms": 2, "twon": ""}, 400, "`twon`"),
        ("price", {"rooms": -1}, 400, "rooms cannot be negative"),
        ("price", {"rooms": 0}, 500, "ZeroDivisionError"),
        ("price", "{1", 400, "JSON"),
        ("Valuer", {"rooms": 1, "twon": ""}, 400, "`twon`"),
        ("lengths", '"table"', 500, "not a dict"),
        ("nameless", {}, 503, "name its arguments"),
        *[("arrays", {"x": x, "blob": ""}, 400, "$.x") for x in ([300], [1.5], ["1"], [[1], []], [None], 1)],
        ("count", {}, 400, "`to`"),
        ("puppet", {}, 400, "use infer"),
        ("opaque", {}, 503, "JSON has no Path"),
        ("absent", {}, 503, "has no 'absent'; it defines ['price'"),
    ],
)
def test_a_call_that_fails_names_its_cause(fleet, model, body, status, cause):
    response = predict(fleet, model, body)
    assert (response.status, cause in response.json["error"]) == (status, True), response.content


async def test_a_class_loads_once_and_gets_batches_in_which_a_fault_stays_its_own(fleet):
    def body(rooms):
        return {"inputs": [{"name": "input", "datatype": "BYTES", "shape": [1, 1], "data": [f'{{"rooms": {rooms}}}']}]}

    async with fleet.producer() as producer:
        sent = [await producer.send("Valuer", body(0), encode=lambda body: json.dumps(body).encode())]
        await until((fleet.app / "waiting").exists)
        for rooms in (1, 2, 13, '"x"'):
            sent.append(await producer.send("Valuer", body(rooms), encode=lambda body: json.dumps(body).encode()))
        await producer.until_newest_is_held(fleet.processes[0], "Valuer")
        (fleet.app / "go").touch()
        *good, unlucky, mistyped = await asyncio.gather(*sent)
    results = [json.loads(answer["outputs"][0]["data"][0]) for answer in good]
    assert [result[:2] for result in results] == [[0, 1], [1, 2], [2, 2]] and len({r[2] for r in results}) == 1
    assert unlucky["error"] == {"code": "INVALID_ARGUMENT", "message": "unlucky"}
    assert "$.rooms" in mistyped["error"]["message"]


def test_a_generator_streams_events(fleet):
    assert predict(fleet, "count", {"to": 2}).content == b'data: {"n":0}\n\ndata: {"n":1}\n\n'
    assert predict(fleet, "ticks", {"to": 2}).content == b"data: 0\n\ndata: 1\n\n"
    assert predict(fleet, "words", {"word": "ab"}).content == b'data: "abab"\n\n'
    broken = predict(fleet, "count", {"to": 3, "fail_at": 1}).content
    assert broken.startswith(b'data: {"n":0}\n\nevent: error\ndata: {"error"') and b"ZeroDivisionError" in broken


async def test_a_generator_is_closed_when_its_caller_leaves(fleet):
    async with fleet.client() as client:
        stream = client.stream("count", {"input": np.array([[b'{"to": 1000000000}']], object)})
        assert (await anext(stream))["output"].tolist() == [[b'{"n":0}']]
        await stream.aclose()
    await until((fleet.app / "closed-1000000000").exists)


async def test_an_async_generator_that_is_waiting_is_closed_too(fleet):
    async with fleet.client() as client:
        stream = client.stream("ticks", {"input": np.array([[b'{"to": 7, "pause": 1000}']], object)})
        await anext(stream)
        await stream.aclose()
    await until((fleet.app / "ticked-7").exists)
    assert predict(fleet, "ticks", {"to": 1}).content == b"data: 0\n\n"


def test_the_description_has_each_functions_schemas(fleet):
    validate(api := msgspec.json.decode(fleet.get("/openapi.json").content))
    taken = api["paths"]["/v2/models/price/predict"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert taken == {"$ref": "#/components/schemas/price.input"}
    arguments = api["components"]["schemas"]["price.input"]["$defs"]["price_arguments"]
    assert (arguments["required"], arguments["properties"]["town"]) == (["rooms"], {"type": "string", "default": "Ely"})
    assert api["components"]["schemas"]["price.output"]["additionalProperties"] == {"type": "number"}


@pytest.mark.parametrize("mode", ["poll", "explicit"])
def test_separate_roles_serve_a_function_with_no_repository_and_follow_its_file(cluster, mode):
    # It has the name of a library.
    (file := cluster.repository / "csv.py").write_text("import csv\ndef answer(): return csv.QUOTE_ALL")
    cluster.nats(), cluster.gateway(), cluster.role("worker", "--model", f"{file}:answer")
    flags = ["--metrics-port=0", f"--model-control-mode={mode}", "--repository-poll-secs=0.1"]
    cluster.role("scheduler", "--model", "models/csv.py:answer", *flags)
    cluster.wait_for("answer")
    assert predict(cluster, "answer", {}).json == 1
    file.write_text("def answer(): return 2")
    if mode == "explicit":
        assert cluster.request("POST", "/v2/repository/models/answer/load").status == 200
    wait_until(lambda: predict(cluster, "answer", {}).json == 2)


@pytest.mark.parametrize(("source", "cause"), [("app.py", "FILE.py:NAME"), ("nowhere.py:f", "is not a file")])
def test_a_source_that_cannot_be_read_is_a_start_error(source, cause):
    with pytest.raises(StartError, match=cause):
        open_named([source])
