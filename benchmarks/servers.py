"""Starts inferfleet, real Triton and mosec on loopback, for benchmarks that compare them."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from inferfleet.cli.up.fleet import free_port

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inferfleet")
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    seconds_to_ready: float
    grpc_port: int = 0
    metrics_port: int = 0
    nats_port: int = 0


@contextlib.contextmanager
def repository_of(model):
    with tempfile.TemporaryDirectory() as repository:
        shutil.copytree(Path(__file__).parent / "models" / model, Path(repository, model))
        yield repository


@contextlib.contextmanager
def running(command, port, environment=None, ready_path="/v2/health/ready", **other_ports):
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **(environment or {})}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        try:
            while not _is_ready(url + ready_path):
                if process.poll() is not None or time.monotonic() - started > 120:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.02)
            yield Server(url, process, time.monotonic() - started, **other_ports)
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                # Triton can hang in a load, and then never ends.
                process.kill()
                process.wait()


def _is_ready(url):
    try:
        return HTTP.open(url, timeout=2).status == 200
    except OSError:
        return False


@contextlib.contextmanager
def inferfleet(repository, *flags):
    port, others = free_port(), {f"{name}_port": free_port() for name in ("grpc", "metrics", "nats")}
    ports = [f"--{name.replace('_', '-')}={number}" for name, number in {"http_port": port, **others}.items()]
    command = [sys.executable, "-m", "inferfleet.cli", "up", "--model-repository", repository, "--drain-timeout", 1]
    # For its queues. The folder for temporary files may be memory.
    CACHE.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=CACHE) as state,
        running([*command, *ports, *flags], port, {"XDG_STATE_HOME": state}, **others) as server,
    ):
        yield server


def triton(repository, *flags, free_port=free_port):
    """Triton 2.51, which nvidia-pytriton holds with its Python backend."""
    home = _installed("triton-2.51", _install_triton)
    server = home / "wheel/pytriton/tritonserver"
    ports = {"http": free_port(), "grpc": free_port(), "metrics": free_port()}
    command = [
        tritonserver(),
        f"--backend-directory={server}/backends",
        f"--cache-directory={server}/caches",
        f"--model-repository={repository}",
        *(f"--{name}-address=127.0.0.1" for name in ports),
        *(f"--{name}-port={port}" for name, port in ports.items()),
        "--exit-timeout-secs=1",
        *flags,
    ]
    # Its Python stub finds packages through the interpreter on PATH.
    environment = {
        "PATH": f"{home}/venv/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{home}/wheel/nvidia_pytriton.libs:{sysconfig.get_config_var('LIBDIR')}",
    }
    return running(command, ports["http"], environment, grpc_port=ports["grpc"], metrics_port=ports["metrics"])


def mosec(script, environment):
    def install(home):
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        packages = ["mosec==0.9.8", *(f"{name}=={version(name)}" for name in ("numpy", "onnxruntime", "orjson"))]
        subprocess.run([home / "bin/pip", "install", "--quiet", *packages], check=True)

    home, port = _installed("mosec-0.9.8", install), free_port()
    flags = ["--address=127.0.0.1", f"--port={port}", "--timeout=30000", "--log-level=warning"]
    environment = {"PATH": f"{home}/bin:{os.environ['PATH']}", **environment}
    return running([home / "bin/python", script, *flags], port, environment, ready_path="/metrics")


def infinity(model, *flags):
    def install(home):
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        packages = ["infinity-emb[server,torch]==0.0.78", f"torch=={version('torch').partition('+')[0]}"]
        subprocess.run([home / "bin/pip", "install", "--quiet", "--no-compile", *packages], check=True)

    home, port = _installed("infinity-0.0.78", install), free_port()
    command = [home / "bin/infinity_emb", "v2", f"--model-id={model}", "--host=127.0.0.1", f"--port={port}"]
    command += ["--no-bettertransformer", "--log-level=warning", "--url-prefix=/v1", *flags]
    quiet = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return running(command, port, quiet | {"INFINITY_HOME": str(home / "cache")}, ready_path="/health")


def tritonserver():
    return _installed("triton-2.51", _install_triton) / "wheel/pytriton/tritonserver/bin/tritonserver"


def perf_analyzer():
    """Triton's load generator, and the environment that it needs."""
    libraries = _installed("triton-2.51", _install_triton) / "wheel/nvidia_pytriton.libs"

    def install(home):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", home]
        subprocess.run([*pip, "tritonclient==2.41.0"], check=True)
        for name, pattern in (("libb64.so.0d", "libb64-*"), ("libcudart.so.12", "libcudart-*")):
            (home / name).symlink_to(next(libraries.glob(pattern)))

    home = _installed("perf-analyzer-2.41", install)
    return home / "bin/perf_analyzer", {"LD_LIBRARY_PATH": str(home)}


def _installed(name, install):
    """Of several processes that ask at once, one installs and the others wait."""
    home = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "installed").exists():
            print(f"installing {name} into {home}", file=sys.stderr)
            # An install may have been cut short.
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
            install(home)
            (home / "installed").touch()
    return home


def _install_triton(home):
    if sys.version_info[:2] != (3, 11) or sys.platform != "linux":
        sys.exit("Triton's Python stub needs Linux and Python 3.11: make clean; make PYTHON=python3.11 benchmark")
    subprocess.run([sys.executable, "-m", "venv", home / "venv"], check=True)
    install = [home / "venv/bin/pip", "install", "--quiet"]
    # With numpy 2 it loads models and then returns broken tensors.
    subprocess.run([*install, "numpy<2", f"onnxruntime=={version('onnxruntime')}"], check=True)
    subprocess.run([*install, "--no-deps", "--target", home / "wheel", "nvidia-pytriton==0.7.0"], check=True)
    server = home / "wheel/pytriton/tritonserver"
    stub = shutil.copy(server / "python_backend_stubs/3.11/triton_python_backend_stub", server / "backends/python")
    for program in (stub, server / "bin/tritonserver"):
        os.chmod(program, 0o755)
