"""Starts inferfleet and real Triton on loopback, for benchmarks that compare them."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from inferfleet.cli.up import free_port

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inferfleet")
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    seconds_to_ready: float


@contextlib.contextmanager
def repository_of(model):
    with tempfile.TemporaryDirectory() as repository:
        shutil.copytree(Path(__file__).parent / "models" / model, Path(repository, model))
        yield repository


@contextlib.contextmanager
def running(command, port, environment=None):
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **(environment or {})}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        try:
            while not _is_ready(url):
                if process.poll() is not None or time.monotonic() - started > 120:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.02)
            yield Server(url, process, time.monotonic() - started)
        finally:
            process.terminate()
            process.wait()


def _is_ready(url):
    try:
        return HTTP.open(f"{url}/v2/health/ready", timeout=2).status == 200
    except OSError:
        return False


def inferfleet(repository, *flags):
    port = free_port()
    ports = ["--http-port", port, "--metrics-port", free_port(), "--nats-port", free_port(), "--drain-timeout", 1]
    return running(
        [
            sys.executable,
            "-m",
            "inferfleet.cli",
            "up",
            "--model-repository",
            repository,
            "--grpc-port=0",
            *ports,
            *flags,
        ],
        port,
    )


def triton(repository):
    """Triton 2.51, which nvidia-pytriton holds with its Python backend."""
    home = _install_triton()
    server, port = home / "wheel/pytriton/tritonserver", free_port()
    command = [
        server / "bin/tritonserver",
        f"--backend-directory={server}/backends",
        f"--model-repository={repository}",
        *("--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--exit-timeout-secs=1"),
        *("--metrics-address=127.0.0.1", f"--metrics-port={free_port()}"),
    ]
    # Its Python stub finds packages through the interpreter on PATH.
    environment = {
        "PATH": f"{home}/venv/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{home}/wheel/nvidia_pytriton.libs:{sysconfig.get_config_var('LIBDIR')}",
    }
    return running(command, port, environment)


def _install_triton():
    if sys.version_info[:2] != (3, 11) or sys.platform != "linux":
        sys.exit("Triton's Python stub needs Linux and Python 3.11: make clean; make PYTHON=python3.11 benchmark")
    home = CACHE / "triton-2.51"
    if not (home / "installed").exists():
        from importlib.metadata import version

        print(f"installing Triton into {home}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", home / "venv"], check=True)
        install = [home / "venv/bin/pip", "install", "--quiet"]
        # With numpy 2 it loads models and then returns broken tensors.
        subprocess.run([*install, "numpy<2", f"onnxruntime=={version('onnxruntime')}"], check=True)
        subprocess.run([*install, "--no-deps", "--target", home / "wheel", "nvidia-pytriton==0.7.0"], check=True)
        server = home / "wheel/pytriton/tritonserver"
        stub = shutil.copy(server / "python_backend_stubs/3.11/triton_python_backend_stub", server / "backends/python")
        for program in (stub, server / "bin/tritonserver"):
            os.chmod(program, 0o755)
        (home / "installed").touch()
    return home
