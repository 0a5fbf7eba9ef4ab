"""`inferfleet bench`, against a real fleet. What it measures is checked against what the models saw."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from inferfleet.cli.bench import command
from inferfleet.cli.options import build_parser
from inferfleet.runtime.process import StartError
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.config.pbtxt import parse_config
from support.callers import body_of
from support.credentials import Certificates, as_windows_file
from support.models import X_TO_Y, Puppet, python_model, write_model
from support.ports import free_port
from support.processes import INFERFLEET, is_alive, is_listening
from support.waiting import wait_until

MODEL_CODE = Path(__file__).parents[1] / "support/model_code"
STAGES = ["queue", "compute_input", "compute_infer", "compute_output", "transport"]
TALLY = """
max_batch_size: 2
input { name: "x" data_type: TYPE_INT32 dims: [ 1 ] }
output [ { name: "sum" data_type: TYPE_INT32 dims: [ 1 ] }, { name: "pid" data_type: TYPE_INT32 dims: [ 1 ] } ]
sequence_batching {
  max_sequence_idle_microseconds: 600000000 oldest {}
  control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32 } }
}
"""
# A batch takes the same time whatever its size, so batches of 1 cannot keep up with 40 a second.
STEADY = """
    import time

    class TritonPythonModel:
        def execute(self, requests):
            time.sleep(0.1)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy())]) for r in requests]
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository = shared_cluster.repository
    shared_cluster.puppet = Puppet(repository, "a <puppet>.é")
    decoupled = X_TO_Y + "model_transaction_policy { decoupled: true }"
    write_model(repository, "streamer", decoupled, {"model.py": (MODEL_CODE / "streamer.py").read_text()})
    write_model(repository, "tally", TALLY, {"model.py": (MODEL_CODE / "tally.py").read_text()})
    shared_cluster.up("--grpc-port", shared_cluster.grpc_port)
    return shared_cluster


@pytest.fixture
def bench(fleet, capsys):
    """In this process, which spares each run the imports."""

    async def bench(*flags, model=fleet.puppet.folder.name, protocol="http", seconds=0.3, as_json=True):
        port = fleet.grpc_port if protocol == "grpc" else fleet.http_port
        address = ["--protocol=nats"] if protocol == "nats" else [f"--url={protocol}://127.0.0.1:{port}"]
        # A busy machine can spend all of a short run on the first request.
        for longer in (1, 4, 16):
            arguments = ["bench", model, *address, f"--seconds={seconds * longer}", *["--json"] * as_json, *flags]
            capsys.readouterr()
            try:
                await command.run(build_parser().parse_args(list(map(str, arguments))), Settings(fleet.nats_url))
            except StartError as error:
                if "every request failed" not in str(error):
                    raise
                continue
            printed = capsys.readouterr().out
            if not as_json or all(run["answered"] > 1 for run in json.loads(printed)["runs"]):
                return json.loads(printed) if as_json else printed
        pytest.fail("nothing was answered")

    return bench


def requests_file(folder, *bodies):
    (folder / "requests.jsonl").write_text("\r\n".join(map(json.dumps, bodies)), "utf-8-sig")
    return folder / "requests.jsonl"


@pytest.mark.parametrize(
    ("protocol", "flags"),
    [("http", []), ("http", ["--http-body=json"]), ("grpc", []), ("nats", []), ("nats", ["--length=50000"])],
    ids=str,
)
async def test_each_protocol_reports_what_the_model_ran(fleet, bench, protocol, flags):
    before = len(fleet.puppet.started)
    [run] = (await bench("--concurrency=3", "--rows=2", "--timeout=60s", *flags, protocol=protocol))["runs"]
    assert run["errors"] == [] and run["requests"] == run["answered"] < len(fleet.puppet.started) - before
    latency = run["latency_ms"]
    assert 0 < latency["p50"] <= latency["p95"] <= latency["p99"] <= latency["p99.9"] <= latency["max"]
    assert list(run["stages_ms"]) == STAGES and 2 <= run["batch_size"] <= 6


@pytest.mark.parametrize("protocol", ["http", "grpc", "nats"])
async def test_errors_are_counted_by_cause_and_late_answers_are_no_goodput(bench, tmp_path, protocol):
    file = requests_file(tmp_path, body_of(sleep=0.01), body_of(refuse="row 1 is \x1b[2Jbad"), body_of(sleep=0.01))
    [run] = (await bench("--input", file, "--deadline=9ms", "--concurrency=2", protocol=protocol))["runs"]
    assert run["goodput"] == run["in_time"] == 0 and run["stages_ms"]["compute_infer"]["p50"] >= 10
    status = "HTTP 400" if protocol == "http" else "INVALID_ARGUMENT"
    if failed := run["requests"] - run["answered"]:
        assert run["errors"] == [{"cause": f"{status}: row 1 is  [2Jbad", "count": failed}]
    assert failed or run["requests"] == 2


async def test_a_rate_does_not_wait_for_answers_so_overload_shows_as_latency(bench, tmp_path):
    file = requests_file(tmp_path, body_of(sleep=0.02))
    [run] = (await bench("--input", file, "--rate=150", seconds=0.25))["runs"]
    # At three times what the model can do, the last request waits for most of those before it.
    assert run["requests"] == run["answered"] > 20 and run["latency_ms"]["max"] > 10 * run["requests"]
    assert run["throughput"] < 0.75 * run["requests"] / run["seconds"]


@pytest.mark.parametrize("protocol", ["grpc", "nats"])
async def test_a_stream_is_read_to_its_end(bench, protocol):
    [run] = (await bench(model="streamer", protocol=protocol))["runs"]
    assert run["errors"] == [] and run["first_chunk_ms"]["p50"] <= run["latency_ms"]["p50"]
    assert run["chunks_per_second"] == pytest.approx(3 * run["throughput"], abs=0.1)


@pytest.mark.parametrize(("protocol", "load"), [("http", "--concurrency=3"), ("grpc", "--rate=80")])
async def test_every_sequence_is_ended_also_where_callers_outnumber_slots(fleet, bench, protocol, load):
    [run] = (await bench(load, "--sequence-length=4", model="tally", protocol=protocol))["runs"]
    assert run["errors"] == []
    batches, ended = fleet.repository / "tally/batches", fleet.repository / "tally/ended"
    steps = [step["ID"] for line in batches.read_text().splitlines() for step in json.loads(line)]
    assert max(map(steps.count, steps)) <= 4 and len(set(steps)) < len(steps)
    wanted = sorted(json.dumps([sequence, "ended"]) for sequence in set(steps))
    wait_until(lambda: ended.exists() and sorted(ended.read_text().splitlines()) == wanted)


async def test_a_sweep_prints_a_row_for_each_load_and_draws_it(bench, tmp_path):
    printed = await bench("--concurrency=4,1,2", "--plot", tmp_path / "plot.svg", seconds=0.15, as_json=False)
    rows = [line.split()[0] for line in printed.splitlines() if line.split()[1:2] in (["caller"], ["callers"])]
    assert rows == ["1", "2", "4"] and "The knee is" in printed
    texts = [element.text for element in ElementTree.parse(tmp_path / "plot.svg").iter() if element.text]
    assert {"1", "2", "4", "p99", "callers"} <= set(texts) and any("a <puppet>.é" in text for text in texts)


@pytest.mark.parametrize(
    ("flags", "details", "message"),
    [
        *(([], {"model": "no such?", "protocol": name}, "unknown model") for name in ("http", "grpc", "nats")),
        ([], {"model": "streamer"}, "decoupled.*use --protocol grpc or nats"),
        (["--model-version=7"], {"protocol": "nats"}, "version 7 is not found"),
        (["--rate=5", "--concurrency=2"], {}, "not both"),
        (["--tune", "--p99=5ms"], {}, "a fleet of its own"),
        (["--protocol=grpc"], {}, "--url is for http"),
    ],
    ids=str,
)
async def test_what_cannot_work_is_refused_with_the_reason(bench, flags, details, message):
    with pytest.raises(StartError, match=message):
        await bench(*flags, **details)


async def test_a_port_that_is_closed_or_of_another_protocol_is_named(fleet, bench):
    for port, message in ((free_port(), "refused"), (fleet.nats_port, "not HTTP|closed")):
        with pytest.raises(StartError, match=f"127.0.0.1:{port}: connection: .*({message})"):
            await bench(f"--url=127.0.0.1:{port}")


@pytest.fixture(scope="module")
def locked_gateway(fleet):
    tls, ports = Certificates(fleet.folder / "tls"), {"https": free_port(), "grpcs": free_port()}
    flags = [f"--http-port={ports['https']}", f"--grpc-port={ports['grpcs']}", f"--tls-client-ca={tls.ca}"]
    flags += [f"--tls-cert={tls.cert}", f"--tls-key={tls.key}"]
    gateway = fleet.role("gateway", *flags, environment={"INFERFLEET_INFER_KEYS": "sesame"})
    wait_until(lambda: all(map(is_listening, ports.values())) or gateway.popen.poll() is not None)

    def is_ready():
        context = tls.context(with_identity=True)
        with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", ports["https"], context=context)) as link:
            link.request("GET", "/v2/health/ready")
            return link.getresponse().status == 200

    wait_until(is_ready)
    return ports, tls


@pytest.mark.parametrize("scheme", ["https", "grpcs"])
async def test_tls_with_a_client_certificate_and_a_key(bench, locked_gateway, monkeypatch, tmp_path, scheme):
    ports, tls = locked_gateway
    ca, cert, key = (
        as_windows_file(tmp_path / file.name, file.read_text())
        for file in map(Path, (tls.ca, tls.client_cert, tls.client_key))
    )
    flags = [f"--url={scheme}://127.0.0.1:{ports[scheme]}", "--client-cert", cert, "--client-key", key]
    with pytest.raises(StartError, match=r"(?i)certificate.verif"):
        await bench(*flags)
    with pytest.raises(StartError, match=r"an API key is needed.*--api-key-file"):
        await bench(*flags, "--ca", ca)
    monkeypatch.setenv("INFERFLEET_API_KEY", "sesame")
    assert (await bench(*flags, "--ca", ca, seconds=0.15))["runs"][0]["errors"] == []


def tuning(folder, *flags):
    """The command and its environment, in which a user's settings must not reach the tuning's own fleet."""
    config = X_TO_Y + "# Mine.\nmax_batch_size: 1 dynamic_batching { default_queue_policy { max_queue_size: 900 } }"
    python_model(folder / "models", "steady", config, STEADY)
    (folder / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(folder / "scratch"), "INFERFLEET_DATA_DIR": str(folder / "models/data")}
    arguments = ["bench", "steady", "--tune", f"--model-repository={folder / 'models'}", "--json", *flags]
    return {"args": [*INFERFLEET, *arguments], "env": environment, "text": True}


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_tuning_finds_that_batches_help_and_leaves_nothing_behind(tmp_path):
    space = ["--batch-sizes=32", "--instance-counts=1", "--windows=0"]
    launch = tuning(tmp_path, "--p99=30s", "--rate=40", "--seconds=0.5", *space)
    before = files_in(tmp_path)
    ended = subprocess.run(**launch, capture_output=True)
    assert ended.returncode == 0, ended.stderr
    found = json.loads(ended.stdout)
    assert [trial["max_batch_size"] for trial in found["trials"]] == [1, 32] and found["confirmation"]["answered"]
    config, _ = parse_config("\n".join(found["config_lines"]).encode(), "printed")
    assert config["max_batch_size"] == found["best"]["max_batch_size"] == 32
    assert config["dynamic_batching"]["default_queue_policy"]["max_queue_size"] == 900
    assert files_in(tmp_path) == before


def test_a_tuning_that_is_stopped_takes_its_fleet_and_copy_with_it(tmp_path):
    with subprocess.Popen(**tuning(tmp_path, "--p99=1s"), stderr=subprocess.PIPE) as process:
        wait_until(lambda: len(psutil.Process(process.pid).children(recursive=True)) > 3)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.communicate()[1] and process.returncode == 130
    wait_until(lambda: not any(map(is_alive, family)) and not files_in(tmp_path / "scratch"))
