"""`inferfleet batch`, against a real fleet."""

import asyncio
import csv
import functools
import json
import os
import pty
import re
import signal
import subprocess
import termios

import nats
import pytest

from inferfleet.runtime.process import StartError
from support.batch import lines_of, run_batch, scored, write_lines
from support.models import onnx_model, python_model, write_model
from support.ports import free_port
from support.processes import INFERFLEET, is_listening
from support.waiting import PATIENCE, wait_until

X_AND_Y = """
input { name: "x" data_type: TYPE_FP32 dims: [ 1 ] } output { name: "y" data_type: TYPE_FP32 dims: [ 1 ] }
max_batch_size: 16
"""
# It takes each request's mean away, so rows that shared a request would get other answers.
HELD = """
    import pathlib, time

    class TritonPythonModel:
        def initialize(self, arguments):
            self.folder = pathlib.Path(arguments["model_repository"])

        def execute(self, requests):
            return [self.answer(request.inputs()[0].as_numpy()) for request in requests]

        def answer(self, x):
            while x.max() >= 50 and (self.folder / "hold").exists():
                time.sleep(0.01)
            if x.max() == -1:
                raise RuntimeError("no minus one")
            if x.max() == -2:
                return pb_utils.InferenceResponse(error=pb_utils.TritonError("away", pb_utils.TritonError.UNAVAILABLE))
            factor = float((self.folder / "factor").read_text())
            return pb_utils.InferenceResponse([pb_utils.Tensor("y", factor * x + (x - x.mean()))])
"""
PIPELINE = """platform: "ensemble" ensemble_scheduling { step {
    model_name: "held" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }"""
FUNCTIONS = """
def price(rooms: int, town: str = "Ely", garden: bool | None = None) -> dict:
    if rooms < 0:
        raise ValueError("too few rooms")
    return {"pounds": -1.5 * rooms, "note": town, "garden": garden}

def shout(texts: list[str]) -> list[str]:
    if "bad" in texts:
        raise ValueError("a bad word")
    return [text.upper() for text in texts]
shout.max_batch_size = 32

def spell(word: str):
    for letter in word:
        if letter == "!":
            raise ValueError("no letter")
        yield letter
"""
KEYS = "infer free\ninfer few tenant=few max_concurrent=2\n"


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet, repository = shared_cluster, shared_cluster.repository
    fleet.held = python_model(repository, "held", X_AND_Y + "dynamic_batching {}", HELD, versions=(1, 2))
    (fleet.held / "config.pbtxt").write_text(X_AND_Y + "dynamic_batching {} version_policy { all {} }")
    write_model(repository, "pipeline", X_AND_Y + PIPELINE, {})
    (repository / "pipeline/1").mkdir(exist_ok=True)
    graph = """g (float[N, 3] features) => (float[N, 1] total, float[N, 3] negated) <int64[1] axes = {1}> {
        total = ReduceSum(features, axes) negated = Neg(features) }"""
    onnx_model(repository, "table", graph, "max_batch_size: 64 dynamic_batching {}")
    for name in ("price", "shout", "spell"):
        write_model(repository, name, 'backend: "function"', {"app.py": FUNCTIONS})
    (fleet.held / "factor").write_text("2")
    fleet.nats(), fleet.scheduler(), fleet.worker()
    fleet.front = fleet.gateway()
    for name in ("held", "pipeline", "table", "price", "shout", "spell"):
        wait_until(lambda name=name: fleet.is_ready(name))
    return fleet


@pytest.fixture(autouse=True)
def _released(fleet):
    yield
    (fleet.held / "hold").unlink(missing_ok=True)
    (fleet.held / "factor").write_text("2")


@pytest.fixture
def batch(fleet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return functools.partial(run_batch, fleet)


def cells_of(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def hundred(folder):
    return write_lines(folder / "in.jsonl", [{"id": f"{n:03}", "x": n} for n in range(100)])


HUNDRED = [{"id": f"{n:03}", "y": 2.0 * n} for n in range(100)]


def start_and_hold(fleet, folder, output="out.jsonl", *flags, **details):
    """Starts the command, and returns once it has stored some rows. It cannot store row 50 while `hold` exists."""
    (fleet.held / "hold").touch()
    arguments = ["batch", "held", hundred(folder), folder / output, f"--url=127.0.0.1:{fleet.http_port}", *flags]
    details = {"stderr": subprocess.PIPE} | details
    process = subprocess.Popen([*INFERFLEET, *map(str, arguments), "--max-in-flight=4"], text=True, **details)
    checkpoint = folder / f"{output}.checkpoint"
    wait_until(lambda: process.poll() is not None or (checkpoint.exists() and b'"030"' in checkpoint.read_bytes()))
    assert process.poll() is None
    return process


@pytest.mark.parametrize("protocol", ["http", "nats"])
def test_a_table_of_numbers_feeds_one_input_in_order(batch, tmp_path, capsys, protocol):
    rows = [f"{n:05},{n},0.1,-1" if n != 700 else "00700,1,oops,3" for n in range(3000)]
    (tmp_path / "in.csv").write_text("\n".join(["id,a,b,c", *rows]))
    assert batch("table", "in.csv", "out.csv", "--json", protocol=protocol) == 3
    header, *cells = cells_of(tmp_path / "out.csv")
    assert header == ["id", "total", "negated.0", "negated.1", "negated.2", "error"]
    assert cells.pop(700) == ["00700", "", "", "", "", "column 'b': 'oops' is not a number"]
    numbers = [n for n in range(3000) if n != 700]
    assert [row[0] for row in cells] == [f"{n:05}" for n in numbers]
    assert [float(row[1]) for row in cells] == pytest.approx([n - 0.9 for n in numbers])
    assert cells[5][2:] == ["-5.0", "-0.1", "1.0", ""]
    printed = capsys.readouterr()
    assert json.loads(printed.out).items() >= {"rows": 3000, "failed": 1}.items()
    assert "'features' is read from 'a', 'b', 'c'" in printed.err and "%|" not in printed.err
    assert sorted(os.listdir(tmp_path)) == ["in.csv", "out.csv"]


@pytest.mark.parametrize("model", ["held", "pipeline"])
def test_a_row_fails_alone_and_no_answer_depends_on_its_neighbours(batch, tmp_path, model):
    write_lines(tmp_path / "in.jsonl", [{"x": x} for x in [*range(200), -1, -2, None, 7]])
    assert batch(model, "in.jsonl", "out.jsonl") == 3
    *good, raised, away, empty, last = lines_of(tmp_path / "out.jsonl")
    assert good == [{"row": n + 1, "y": 2.0 * n} for n in range(200)] and last == {"row": 204, "y": 14.0}
    assert "no minus one" in raised["error"] and "away" in away["error"]
    assert empty == {"row": 203, "error": "column 'x' has no value"}


def test_a_function_gets_cells_as_its_annotations_say_and_its_text_stays_text(batch, tmp_path):
    (tmp_path / "in.csv").write_text("id,rooms,town,garden\n007,2,=1+1,TRUE\n@x,4,,\n-3,-1,Ely,0\n4,2,0123,false\n")
    assert batch("price", "in.csv", "out.csv") == 3
    assert cells_of(tmp_path / "out.csv") == [
        ["id", "output.pounds", "output.note", "output.garden", "error"],
        ["007", "-3.0", "'=1+1", "True", ""],
        ["'@x", "-6.0", "Ely", "", ""],
        ["-3", "", "", "", "too few rooms"],
        ["4", "-3.0", "0123", "False", ""],
    ]


def test_an_output_with_the_name_of_a_kept_column_is_renamed(fleet, tmp_path):
    assert scored(fleet, tmp_path, "held", [{"x": 1, "y": 5}], "--keep=y") == [{"row": 1, "y": 5, "output.y": 2.0}]


def test_a_request_of_several_rows_is_split_until_the_bad_one_stands_alone(batch, tmp_path):
    words = ["bad" if n == 900 else f"w{n}" for n in range(1000)]
    write_lines(tmp_path / "in.jsonl", [{"word": word} for word in words])
    assert batch("shout", "in.jsonl", "out.jsonl", "--column=input=word", "--keep=word", "--rows=32") == 3
    results = lines_of(tmp_path / "out.jsonl")
    assert results.pop(900) == {"row": 901, "word": "bad", "error": "a bad word"}
    assert [result["output"] for result in results] == [word.upper() for word in words if word != "bad"]


@pytest.mark.parametrize("protocol", ["http", "nats"])
def test_a_streaming_function_gives_a_list(batch, tmp_path, protocol):
    write_lines(tmp_path / "in.jsonl", [{"id": 2**70, "word": word} for word in ("aé", "", "a!")])
    assert batch("spell", "in.jsonl", "out.jsonl", protocol=protocol) == 3
    results = [{"output": ["a", "é"]}, {"output": []}, {"error": "no letter"}]
    assert lines_of(tmp_path / "out.jsonl") == [{"id": 2**70} | result for result in results]


@pytest.mark.parametrize(("number", "suffix"), [(signal.SIGINT, "csv"), (signal.SIGKILL, "parquet")])
def test_an_interrupted_run_goes_on_and_equals_a_whole_one(fleet, batch, tmp_path, capsys, number, suffix):
    if suffix == "parquet":
        pytest.importorskip("pyarrow")
    process, output = start_and_hold(fleet, tmp_path, f"out.{suffix}"), tmp_path / f"out.{suffix}"
    with pytest.raises(StartError, match="another `inferfleet batch` is writing"):
        batch("held", "in.jsonl", output)
    process.send_signal(number)
    said = process.communicate()[1]
    assert number == signal.SIGKILL or (process.returncode == 130 and "run again" in said and "Traceback" not in said)
    assert not output.exists()
    (fleet.held / "hold").unlink()
    checkpoint = tmp_path / f"out.{suffix}.checkpoint"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-5])
    assert batch("held", "in.jsonl", output, "--json") == 0
    assert 30 <= json.loads(capsys.readouterr().out)["resumed_at"] < 50
    assert batch("held", "in.jsonl", f"whole.{suffix}") == 0
    assert output.read_bytes() == (tmp_path / f"whole.{suffix}").read_bytes() and not checkpoint.exists()


def test_a_changed_input_flag_or_model_is_noticed_and_nothing_is_lost(fleet, batch, tmp_path):
    process = start_and_hold(fleet, tmp_path)
    process.kill()
    process.communicate()
    (fleet.held / "hold").unlink()
    for arguments, cause in [
        (["pipeline"], "another model"),
        (["held", "--keep=x"], "another --keep"),
        (["held", "--model-version=1"], "version 1 answers, and not --model-version 2"),
    ]:
        with pytest.raises(StartError, match=cause):
            batch(*arguments, "in.jsonl", "out.jsonl")
    (tmp_path / "in.jsonl").write_text(hundred(tmp_path).read_text().replace("99}", "98}"))
    with pytest.raises(StartError, match="another input file"):
        batch("held", "in.jsonl", "out.jsonl")
    (fleet.held / "factor").write_text("3")
    with pytest.raises(StartError, match="another answer for row 2"):
        batch("held", hundred(tmp_path), "out.jsonl")
    assert batch("held", "in.jsonl", "out.jsonl", "--ignore-model-change") == 0
    results = lines_of(tmp_path / "out.jsonl")
    assert results[:30] == HUNDRED[:30] and results[99] == {"id": "099", "y": 297.0}


def test_it_rides_out_a_gateways_restart_and_shows_progress_on_a_terminal(fleet, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    process, shown = start_and_hold(fleet, tmp_path, stderr=theirs), b""
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        fleet.front.kill()
        while b"waiting for the fleet" not in shown:
            shown += terminal.read(4096)
        (fleet.held / "hold").unlink()
        fleet.front.start()
        while not re.search(rb"100/100 \[[0-9:]+<00:00", shown):
            shown += terminal.read(4096)
        assert process.wait() == 0
    assert lines_of(tmp_path / "out.jsonl") == HUNDRED


@pytest.mark.parametrize("protocol", ["http", "nats"])
async def test_its_requests_take_the_background_lane(fleet, batch, tmp_path, protocol):
    connection = await nats.connect(fleet.nats_url)
    seen = await connection.subscribe("inferfleet.infer.held.>")
    await connection.flush()
    assert await asyncio.to_thread(batch, "held", hundred(tmp_path), "out.jsonl", protocol=protocol) == 0
    assert (await seen.next_msg(PATIENCE)).subject == "inferfleet.infer.held.background"
    await connection.close()


def test_a_key_with_a_quota_gets_every_row(fleet, batch, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text(KEYS)
    port = free_port()
    gateway = fleet.role("gateway", "--http-port", port, "--api-keys", tmp_path / "keys")
    wait_until(lambda: is_listening(port))
    arguments = ["held", hundred(tmp_path), "out.jsonl", f"--url=127.0.0.1:{port}"]
    with pytest.raises(StartError, match=r"HTTP 401.*--api-key-file"):
        batch(*arguments)
    monkeypatch.setenv("INFERFLEET_API_KEY", "few")
    assert batch(*arguments) == 0 and lines_of(tmp_path / "out.jsonl") == HUNDRED
    gateway.kill()


@pytest.mark.parametrize(
    ("model", "content", "flags", "cause"),
    [
        ("table", "id,a,b\n1,2,3", [], "takes 3 values, and 2 columns"),
        ("table", "a;b;c\n1;2,5;3", [], "row 1: column 'b': '2,5' has a comma.*--decimal comma"),
        ("table", "a;b;c\n1;2.500;3", [], "'2.500' may be thousands"),
        ("table", "a,b,c\n1,2,3", ["--column=feature=a..c"], "no input 'feature'"),
        ("table", "a,b,c\n1,2,3", ["--rows=65"], "at most 64"),
        ("price", "room\n1", [], "no column for the model's input 'rooms'"),
        ("price", "rooms\n1", ["--value=garden=maybe"], "--value garden: 'maybe' is not true or false"),
        ("absent", "x\n1", [], "unknown model"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(batch, tmp_path, model, content, flags, cause):
    (tmp_path / "in.csv").write_text(content)
    with pytest.raises(StartError, match=cause):
        batch(model, "in.csv", "out.csv", *flags)
    assert os.listdir(tmp_path) == ["in.csv"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.checkpoint"])
def test_a_file_that_is_not_its_own_is_kept(batch, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}\n')
    with pytest.raises(StartError, match="is not overwritten"):
        batch("held", hundred(tmp_path), "out.jsonl")
    assert (tmp_path / name).read_text() == '{"mine": 1}\n' and len(os.listdir(tmp_path)) == 2
