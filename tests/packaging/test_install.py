"""The package, installed outside the checkout: from a wheel and from a git URL."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from support.callers import body_of, floats_in
from support.models import onnx_model

ROOT = Path(__file__).parents[2]

# They download the package's dependencies.
pytestmark = pytest.mark.timeout(600)


def run(*command, cwd=None):
    # As a variable, it also reaches the pip that sets up a build.
    environment = {**os.environ, "PIP_COMPILE": "false", "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_build_context(folder):
    """What .dockerignore lets through, so that a build proves that list and leaves the checkout alone."""
    folder.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


class Venv:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python, self.inferfleet = folder / "bin/python", folder / "bin/inferfleet"
        (self.packages,) = folder.glob("lib/*/site-packages")

    def install(self, *arguments):
        run(sys.executable, "-m", "pip", "--python", self.python, "install", *arguments)

    def up(self, cluster):
        return cluster.up(program=[self.inferfleet], environment={"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""})


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, copy_build_context(folder / "source"))
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    (installed := Venv(folder)).install(wheel)
    yield installed
    # pytest keeps the folders of its last runs, and this one is large.
    shutil.rmtree(folder)


@pytest.fixture
def fresh(from_wheel, tmp_path):
    """Holds only what the wheel depends on, which pip would be slow to fetch again."""
    fresh, ours = Venv(tmp_path / "venv"), shutil.ignore_patterns("inferfleet*", "triton_python_backend_utils")
    shutil.copytree(from_wheel.packages, fresh.packages, ignore=ours, copy_function=os.link, dirs_exist_ok=True)
    yield fresh
    shutil.rmtree(tmp_path / "venv")


@pytest.fixture
def two_models(cluster):
    shutil.copytree(ROOT / "examples/models", cluster.repository, dirs_exist_ok=True)
    onnx_model(cluster.repository, "twice", "twice (float[N, 1] x) => (float[N, 1] y) { y = Add(x, x) }")
    return cluster


def test_the_wheel_holds_every_source_file_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    source = wheel.parent / "source"
    files = [path for package in source.glob("*/__init__.py") for path in package.parent.rglob("*") if path.is_file()]
    assert "inferfleet/client/py.typed" in packed
    expected = {f"inferfleet/{path.relative_to(source)}" for path in files}
    assert packed == expected | {"triton_python_backend_utils/__init__.py"}


def test_the_wheel_alone_serves_python_models_and_gives_onnx_the_install_line(from_wheel, two_models):
    from_wheel.up(two_models)
    assert floats_in(two_models.infer("add_one", body_of(1.0)).json) == [2.0]
    run(from_wheel.python, "-I", "-c", "from triton_python_backend_utils import Logger; Logger.log_info('no server')")
    assert "[[2.0, 3.0, 4.0]]" in run(from_wheel.python, "-I", ROOT / "examples/python_client.py", two_models.nats_url)

    (entry,) = [entry for entry in two_models.index() if entry["name"] == "twice"]
    assert entry["state"] == "UNAVAILABLE" and "pip install 'inferfleet[cpu]'" in entry["reason"]
    refusal = two_models.infer("twice", body_of(1.0))
    assert refusal.status >= 400 and "pip install 'inferfleet[cpu]'" in refusal.json["error"]


def test_a_git_url_with_the_cpu_extra_serves_onnx(fresh, two_models, tmp_path):
    source = copy_build_context(tmp_path / "source")
    shutil.copy(ROOT / ".gitignore", source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run(*git, *arguments, cwd=source)
    # Older versions of pip want a host in the URL.
    fresh.install(f"inferfleet[cpu] @ git+{source.as_uri().replace('file://', 'file://localhost', 1)}")
    shutil.rmtree(source)

    fresh.up(two_models)
    assert floats_in(two_models.infer("twice", body_of(21.0)).json) == [42.0]
