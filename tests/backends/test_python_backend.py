"""How a model.py is loaded, and the Python environment that it runs in."""

import fcntl
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from inferfleet.schemas.errors import LoadError
from inferfleet.workers.envs.archives import unpacked
from support.callers import body_of
from support.models import X_TO_Y, python_model
from support.waiting import wait_until

PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
TELLS = """
import os, sys
class TritonPythonModel:
    def execute(self, requests):
        told = [eval(json.loads(request.parameters())["tell"]) for request in requests]
        return [pb_utils.InferenceResponse(parameters={"value": json.dumps(value)}) for value in told]
"""
IMPORTS = "import helper, shared, queue\nfrom . import sibling\nfrom .parts.deep import DEPTH\n"
COMPLETES = """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(8)
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [1]})
        config.as_dict()["output"].append({"name": "y", "data_type": "TYPE_FP32", "dims": [1]})
        config.as_dict()["name"] = "other"
        return config

    def execute(self, requests): ...
"""


def make_environment(folder, **modules):
    venv.create(folder, symlinks=True)
    packages = folder / "lib" / PYTHON / "site-packages"
    for name, source in modules.items():
        (packages / f"{name}.py").write_text(source)
    return packages


def model_in(repository, name, environment, config=""):
    config += f'\nparameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{environment}" }} }}'
    return python_model(repository, name, X_TO_Y + config, TELLS)


def write_models_with_helpers(repository):
    for name in ("first", "second"):
        folder = python_model(repository, name, X_TO_Y, IMPORTS + TELLS)
        (folder / "1/parts").mkdir()
        files = {"1/helper.py": f"OWNER = {name!r}", "shared.py": "LEVEL = 'model'", "1/sibling.py": "SEEN = True"}
        files |= {"1/parts/deep.py": "from .. import sibling\nDEPTH = 2", "1/queue.py": "raise SystemExit"}
        for path, source in files.items():
            (folder / path).write_text(source)
    # As an editor on Windows saves it.
    model = repository / "second/1/model.py"
    model.write_text(model.read_text(), "utf-8-sig", newline="\r\n")


def write_models_with_environments(repository, home):
    own = home / "own env"
    packages = make_environment(own, only_here="WHERE = 'venv'")
    # The same numpy under another path, which tells whose was imported.
    for folder in Path(np.__file__).parent.parent.glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    with (own / "bin/activate").open("a") as script:
        script.write("\necho activated; export FROM_SCRIPT=yes\n")
    model_in(repository, "venv", own)

    make_environment(home / "to-pack", only_here="WHERE = 'archive'")
    folder = model_in(repository, "packed", "$$TRITON_MODEL_DIRECTORY/env.tar.gz", "instance_group { count: 2 }")
    with tarfile.open(folder / "env.tar.gz", "w:gz") as archive:
        archive.add(home / "to-pack", "env")

    folder = model_in(repository, "copied", "$$TRITON_MODEL_DIRECTORY/env")
    make_environment(folder / "env", only_here="WHERE = 'copy'")
    shutil.rmtree(folder / "env/bin")

    make_environment(home / "clashes", structlog="raise ImportError('too old')")
    (home / "old/lib/python3.8/site-packages").mkdir(parents=True)
    (home / "text.tar.gz").write_text("version https://git-lfs")
    for name in ("clashes", "old", "absent", "text.tar.gz"):
        model_in(repository, name, home / name)


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    repository, home = shared_cluster.repository, shared_cluster.folder
    write_models_with_helpers(repository)
    write_models_with_environments(repository, home)
    python_model(repository, "completes", "max_batch_size: 2", COMPLETES)
    python_model(repository, "forgets", "", COMPLETES.replace("return config", ""))
    # A user's cache may hold the brokers.
    (home / "cache/inferfleet").mkdir(parents=True)
    brokers = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inferfleet/brokers")
    if brokers.exists():
        (home / "cache/inferfleet/brokers").symlink_to(brokers)
    shared_cluster.up(environment={"XDG_CACHE_HOME": str(home / "cache")})
    return shared_cluster


def tell(fleet, model, expression):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [0]}
    response = fleet.infer(model, {**body_of(tell=expression), "inputs": [tensor]})
    assert response.status == 200, response.content
    return json.loads(response.json["parameters"]["value"])


@pytest.mark.parametrize("model", ["first", "second"])
def test_each_model_imports_its_own_helpers_by_name_and_relatively(fleet, model):
    found = tell(fleet, model, "helper.OWNER, shared.LEVEL, sibling.SEEN, DEPTH, __name__, pb_utils.get_model_dir()")
    assert found == [model, "model", True, 2, "1.model", str(fleet.repository / model / "1")]


def test_auto_completion_takes_the_fields_that_triton_takes(fleet):
    config = fleet.get("/v2/models/completes/config").json
    assert (config["name"], config["max_batch_size"]) == ("completes", 8)
    assert (config["input"][0]["optional"], config["output"][0]["label_filename"]) == (False, "")


@pytest.mark.parametrize(("model", "where"), [("venv", "venv"), ("packed", "archive"), ("copied", "copy")])
def test_a_model_runs_in_an_environment_that_has_no_inferfleet(fleet, model, where):
    assert tell(fleet, model, "__import__('only_here').WHERE") == where


def test_the_environment_is_activated_and_its_own_numpy_wins(fleet):
    home = str(fleet.folder / "own env")
    numpy, prefix, variables = tell(fleet, "venv", "np.__file__, sys.prefix, dict(os.environ)")
    assert numpy.startswith(home) and prefix == home
    assert variables["FROM_SCRIPT"] == "yes" and variables["PATH"].startswith(f"{home}/bin:")


def test_an_instance_that_dies_comes_back_in_its_environment(fleet):
    os.kill(first := tell(fleet, "venv", "os.getpid()"), 9)
    wait_until(lambda: fleet.metric("inferfleet_instance_restarts_total", "venv") == 1)
    assert tell(fleet, "venv", f"__import__('only_here').WHERE, os.getpid() != {first}") == ["venv", True]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("absent", "absent does not exist"),
        ("old", f"Make it again with Python {PYTHON[6:]}"),
        ("text.tar.gz", "it is not a tar archive"),
        ("clashes", "(ImportError: too old). Upgrade the package"),
        ("forgets", "auto_complete_config must return the ModelConfig, not NoneType"),
    ],
)
def test_a_model_that_cannot_load_says_what_to_do(fleet, model, reason):
    assert [reason in entry["reason"] for entry in fleet.index() if entry["name"] == model] == [True]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/inferfleet/environments-1"


def write_archive(path, *members):
    with tarfile.open(path, "w:gz") as archive:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            member.size = 1 << 16 if kind == tarfile.REGTYPE else 0
            archive.addfile(member, io.BytesIO(os.urandom(member.size)))
    return path


def test_an_archive_is_unpacked_once_for_each_content(tmp_path, cache):
    archive = write_archive(tmp_path / "env.tar.gz", ("lib/a", tarfile.REGTYPE, ""))
    with ThreadPoolExecutor(4) as threads:
        (folder,) = set(threads.map(unpacked, [archive] * 4, "mmmm"))
    (folder / "mark").touch()
    assert (unpacked(shutil.copy(archive, tmp_path / "copy.tar.gz"), "m") / "mark").exists()
    write_archive(archive, ("lib/b", tarfile.REGTYPE, ""))
    assert [path.name for path in unpacked(archive, "m").rglob("*")] == ["lib", "b"]


@pytest.mark.parametrize("fault", ["parent", "through a link", "link in a link", "hard link", "pipe", "cut short"])
def test_a_bad_archive_leaves_nothing_behind(tmp_path, cache, fault):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "kept").write_text("mine")
    members = {
        "parent": [("../../../../outside/kept", tarfile.REGTYPE, "")],
        "through a link": [("lib", tarfile.SYMTYPE, str(outside)), ("lib/kept", tarfile.REGTYPE, "")],
        "hard link": [("lib", tarfile.LNKTYPE, str(outside / "kept")), ("lib", tarfile.REGTYPE, "")],
        "link in a link": [("lib", tarfile.SYMTYPE, str(outside)), ("lib/new", tarfile.SYMTYPE, "x")],
        "pipe": [("lib", tarfile.FIFOTYPE, "")],
        "cut short": [("a", tarfile.REGTYPE, ""), ("b", tarfile.REGTYPE, "")],
    }
    archive = write_archive(tmp_path / "env.tar.gz", *members[fault])
    if fault == "cut short":
        os.truncate(archive, 100_000)
    with pytest.raises(LoadError, match="cannot unpack"):
        unpacked(archive, "m")
    assert (outside / "kept").read_text() == "mine" and not any(path.is_dir() for path in cache.iterdir())


def test_unpacking_removes_what_nothing_runs_on_if_it_is_the_same_models_or_long_unused(tmp_path, cache):
    def archive():
        return write_archive(tmp_path / "env.tar.gz", ("lib/a", tarfile.REGTYPE, ""))

    def by_an_instance_that_has_ended(model):
        source = "import sys, pathlib, inferfleet.workers.envs.archives as a; "
        source += "print(a.unpacked(pathlib.Path(sys.argv[1]), sys.argv[2]))"
        return Path(subprocess.check_output([sys.executable, "-c", source, archive(), model], text=True).strip())

    running = unpacked(archive(), "m")
    replaced, asleep, forgotten = map(by_an_instance_that_has_ended, ("m", "other", "gone"))
    os.utime(forgotten.with_suffix(".lock"), (0, 0))
    newest = unpacked(archive(), "m")
    assert {path.stem for path in cache.iterdir()} == {running.name, asleep.name, newest.name, "unpacking"}
    assert [folder.exists() for folder in (running, asleep, replaced, forgotten)] == [True, True, False, False]


def test_instances_hold_the_environment_that_they_have_moved_into(fleet):
    lock = Path(tell(fleet, "packed", "__import__('sys').prefix")).parent.with_suffix(".lock")
    with lock.open("r+") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


FILLS = """
    class TritonPythonModel:
        def execute(self, requests):
            xs = [request.inputs()[0].as_numpy() for request in requests]
            return [pb_utils.InferenceResponse([tensor]) for tensor in getattr(self, "%s")(xs)]

        def one_buffer(self, xs):
            buffer = np.empty(8, np.float32)
            return [pb_utils.Tensor("y", np.negative(x, out=buffer[: x.size].reshape(x.shape))) for x in xs]

        def afterwards(self, xs):
            results = np.zeros((len(xs), 1, 1), np.float32)
            tensors = [pb_utils.Tensor("y", result) for result in results]
            np.negative(xs, out=results)
            return tensors
"""


def test_each_request_gets_its_own_values_from_a_shared_array(cluster):
    config = X_TO_Y + " max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 30000000 }"
    ways = ("one_buffer", "afterwards")
    for way in ways:
        python_model(cluster.repository, way, config, FILLS % way)
    cluster.up()
    for way in ways:
        cluster.wait_for(way)
        with ThreadPoolExecutor(3) as pool:
            answers = pool.map(cluster.infer, [way] * 3, map(body_of, (1, 2, 3)))
        assert [answer.json["outputs"][0]["data"] for answer in answers] == [[-1], [-2], [-3]]
