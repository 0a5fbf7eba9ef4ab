"""The examples and the README's commands, run as their users run them."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from inferfleet.cli.options import variable_for
from support.hub_models import require_on_hub
from support.processes import INFERFLEET, is_alive
from support.waiting import wait_until

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
DEMO = [sys.executable, EXAMPLES / "demo.py"]


def run(*command, **environment):
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=150)


def readme_commands(blocks=slice(1, None)):
    """The first block serves names from the hub, and the others work in a checkout."""
    found = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    lines = "".join(found[blocks]).replace("\\\n", " ").splitlines()
    return [shlex.join(words) for line in lines if (words := shlex.split(line, comments=True))]


def start_as_written(cluster, command):
    """In a folder that looks like a checkout. Variables stand in for the usual ports, and cut long runs short."""
    program, *arguments = shlex.split(command.replace("localhost:8000", f"127.0.0.1:{cluster.http_port}"))
    programs = {
        ".venv/bin/inferfleet": INFERFLEET,
        "inferfleet": INFERFLEET,
        "curl": ["curl", "-fsS", "--noproxy", "*"],
    }
    assert program in programs, f"teach this test to run: {command}"
    if not shutil.which(programs[program][0]):
        pytest.skip(f"needs {program}")
    settings = {f"{name}_port": getattr(cluster, f"{name}_port") for name in ("http", "grpc", "nats", "metrics")}
    settings |= {"nats_url": cluster.nats_url, "url": f"http://127.0.0.1:{cluster.http_port}", "seconds": 0.5}
    settings |= {"max_in_flight": 64, "batch_sizes": 8, "instance_counts": 1, "windows": 0}
    return cluster.run([*programs[program], *arguments], {variable_for(key): str(v) for key, v in settings.items()})


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    """The one that the README starts."""
    shutil.copytree(EXAMPLES / "models", shared_cluster.folder / "examples/models")
    [command] = [command for command in readme_commands() if "inferfleet up " in command]
    up = start_as_written(shared_cluster, command)
    wait_until(lambda: "inferfleet is ready" in up.log or up.popen.poll() is not None, 120)
    assert "serving 1 of 1" in up.log, up.log
    return shared_cluster


@pytest.fixture(scope="module")
def fetched_model():
    """Fetched apart from the demo, so that a fault in the demo's own fetching fails instead of skipping."""
    script = (
        "from huggingface_hub import hf_hub_download\n"
        "for name in ('onnx/model.onnx', 'tokenizer.json'): hf_hub_download('Xenova/all-MiniLM-L6-v2', name)"
    )
    fetching = run(sys.executable, "-c", script, HF_HUB_DISABLE_TELEMETRY="1")
    assert "ImportError" not in fetching.stderr and "ModuleNotFoundError" not in fetching.stderr
    if fetching.returncode:
        pytest.skip(f"cannot fetch Xenova/all-MiniLM-L6-v2: {fetching.stderr.strip().splitlines()[-1]}")


@pytest.mark.parametrize("command", [c for c in readme_commands() if not re.match(r"make |\S*inferfleet up ", c)])
def test_the_readmes_commands_work(fleet, command):
    process = start_as_written(fleet, command)
    assert process.popen.wait(150) == 0 and "Traceback" not in process.log, process.log
    if command.startswith("curl") and "add_one/infer" in command:
        assert json.loads(process.log)["outputs"][0]["data"] == [2, 3, 4]
    else:
        assert process.log.strip()


def test_the_readmes_first_commands_embed_and_rerank(cluster):
    pytest.importorskip("sentence_transformers")
    install, start, *calls = readme_commands(slice(1))
    require_on_hub(*shlex.split(start)[3::2])
    up = start_as_written(cluster, start)
    wait_until(lambda: "inferfleet is ready" in up.log or up.popen.poll() is not None, 150)
    assert install == "pip install '.[hub]'" and "serving 2 of 2" in up.log, up.log
    callers = [start_as_written(cluster, call) for call in calls]
    assert [caller.popen.wait(60) for caller in callers] == [0, 0]
    embedded, ranked = (json.loads(caller.log) for caller in callers)
    assert len(embedded["data"][0]["embedding"]) == 384 and [one["index"] for one in ranked["results"]] == [1, 0]


@pytest.mark.parametrize("command", [command for command in readme_commands() if command.startswith("make ")])
def test_the_readmes_make_targets_run_what_is_tested(command):
    """Run for real they would install gigabytes, and this test again."""
    plan = run(*shlex.split(command), "--dry-run", "--no-print-directory", "-C", ROOT, MAKEFLAGS="")
    assert plan.returncode == 0, plan.stderr
    runs = {"make demo": "python examples/demo.py", "make test": "--core", "make test-all": "python -m pytest"}
    assert runs.get(command, ".venv/bin/") in plan.stdout.splitlines()[-1]


def test_the_python_client_example(fleet):
    done = run(sys.executable, EXAMPLES / "python_client.py", fleet.nats_url)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("y = [[2.0, 3.0, 4.0]], from ")


def test_the_nats_producer_needs_neither_inferfleet_nor_numpy(fleet):
    without = "import runpy, sys; sys.modules.update(inferfleet=None, numpy=None); del sys.argv[0]; "
    launcher = without + "runpy.run_path(sys.argv[0], run_name='__main__')"
    done = run(sys.executable, "-c", launcher, EXAMPLES / "nats_producer.py", fleet.nats_url)
    assert (done.returncode, done.stderr) == (0, "")
    answers = [line.partition("  (message ")[0] for line in done.stdout.splitlines()]
    assert answers == ["[1.0, 1.5] -> [2.0, 2.5]", "[2.0, 2.5] -> [3.0, 3.5]", "[3.0, 3.5] -> [4.0, 4.5]"]


def test_the_nats_producer_hears_that_there_is_no_queue(cluster):
    cluster.nats()
    done = run(sys.executable, EXAMPLES / "nats_producer.py", cluster.nats_url)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("nats_producer: no queue listens on inferfleet.infer.add_one")


def test_streamed_dial_tones_are_heard_rightly_while_an_instance_is_killed(cluster):
    assert run(sys.executable, EXAMPLES / "dial_tones/build.py", cluster.repository).returncode == 0
    up = cluster.up()
    cluster.wait_for("dial_tones", 2)
    numbers = ["123A456B789C*0#D", "5550100555010055"]
    caller = cluster.run([sys.executable, EXAMPLES / "dial_tones/call.py", "--nats-url", cluster.nats_url, *numbers])
    wait_until(lambda: cluster.metric("nv_inference_request_success", "dial_tones") > 20)
    os.kill(up.events("instance is ready")[0]["pid"], signal.SIGKILL)
    assert caller.popen.wait(60) == 0, caller.log
    assert sorted(re.findall(r"dialled (\S+), heard (\S+):", caller.log)) == [(n, n) for n in numbers]
    assert cluster.metric("inferfleet_sequences_moved_total", "dial_tones") == 1


def start_demo(cluster):
    """Returns the demo, its fleet's processes, and the folder that its temporary files go to."""
    scratch = cluster.folder / "scratch"
    scratch.mkdir()
    demo = cluster.run(DEMO, {"TMPDIR": str(scratch)})
    wait_until(lambda: "Embedding" in demo.log or demo.popen.poll() is not None, 120)
    assert demo.popen.poll() is None, demo.log
    return demo, demo.descendants(), scratch


def assert_nothing_is_left(family, scratch):
    assert family and not any(map(is_alive, family))
    assert not list(scratch.glob("inferfleet*"))


def test_the_demo_batches_over_every_protocol_and_finds_paraphrases(fetched_model, cluster):
    demo, family, scratch = start_demo(cluster)
    assert demo.popen.wait(120) == 0, demo.log
    rows = re.findall(r"^  (HTTP|gRPC|NATS) +(\d+) +(\d+) +[\d.]+ ms", demo.log, re.MULTILINE)
    is_batched = {(protocol, int(callers) > 1): int(batches) < 48 for protocol, callers, batches in rows}
    assert is_batched == {(protocol, many): many for protocol in ("HTTP", "gRPC", "NATS") for many in (False, True)}
    assert "its limit of 256 tokens" in demo.log
    # The file holds its sentences in pairs of like meaning.
    sentences = (EXAMPLES / "sentences.txt").read_text().splitlines()
    neighbours = re.findall(r"^  (\S.*)\n    0\.\d\d  (.*)$", demo.log, re.MULTILINE)
    assert len(neighbours) == 5 and set(neighbours) <= set(zip(sentences[::2], sentences[1::2], strict=True))
    assert_nothing_is_left(family, scratch)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_an_interrupted_demo_exits_clean(fetched_model, cluster, number):
    demo, family, scratch = start_demo(cluster)
    demo.popen.send_signal(number)
    assert demo.popen.wait(120) == 130
    assert demo.log.endswith("Interrupted.\n") and "Traceback" not in demo.log
    assert_nothing_is_left(family, scratch)


def test_the_demo_says_in_one_line_that_it_cannot_fetch_the_model(tmp_path):
    done = run(*DEMO, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert done.returncode == 1
    assert re.fullmatch(r"demo: cannot fetch onnx/model.onnx of Xenova/all-MiniLM-L6-v2 .+\n", done.stderr)
