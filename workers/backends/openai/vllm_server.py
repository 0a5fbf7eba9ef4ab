"""A `vllm serve` that lives exactly as long as its instance."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from pathlib import Path

from ....runtime.logs import log
from ....runtime.process import describe_exit, start_thread
from ....schemas.config.model_config import Config
from ....schemas.errors import LoadError
from ..base import Context
from .address import Address
from .vllm_arguments import as_flags, device_variables, read_arguments, secret_variables

_STOP_SECONDS = 5.0
_NO_STATISTICS = dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1")
# Removes a folder and kills its process group once our end of its input closes, as it does however we end.
# A parent-death signal would reach only vLLM's front end, and leave the processes that hold the GPUs.
# It ignores the guardian's SIGTERM, which may come before it has removed the folder.
_WARDEN = ["/bin/sh", "-c", 'trap "" TERM; read _; command -p rm -rf -- "$0"; kill -s KILL 0']


class VllmServer:
    def __init__(self, config: Config, context: Context) -> None:
        folder = context.folder / str(context.version)
        self.arguments = arguments = read_arguments(folder / "model.json")
        devices = device_variables(config, context.slot, arguments, os.environ)
        program = shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent)
        if not program:
            raise LoadError(
                "this model needs the command vllm on the worker's PATH (pip install vllm, in any environment), "
                "or the parameter base_url of an engine that is running"
            )
        # vLLM's key does not guard /invocations, which generates too, nor /tokenize or /metrics.
        # So it listens in a folder that only our user can enter.
        private = tempfile.mkdtemp(prefix="inferfleet-")
        socket_path = os.path.join(private, "vllm.sock")
        self.address = Address("http://localhost/v1", secrets.token_hex(16), socket_path=socket_path)
        listening = ["--uds", socket_path, "--disable-uvicorn-access-log"]
        self._warden = subprocess.Popen([*_WARDEN, private], stdin=subprocess.PIPE, process_group=0)
        try:
            self._process = subprocess.Popen(
                [os.path.abspath(program), "serve", arguments["model"], *as_flags(arguments), *listening],
                env={
                    **os.environ,
                    **devices,
                    **secret_variables(arguments),
                    **_NO_STATISTICS,
                    # A host in `image_hosts` could otherwise send it anywhere.
                    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": os.environ.get("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0"),
                    "VLLM_API_KEY": self.address.key,
                    # For the sockets between its front end and its core, which carry the prompts.
                    "VLLM_RPC_BASE_PATH": private,
                },
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=self._warden.pid,
            )
        except OSError as error:
            self._warden.communicate()
            raise LoadError(f"cannot run {program}: {error.strerror}") from None
        self._last_lines = deque[str](maxlen=5)
        self._is_stopping = False
        self._relay = start_thread("vllm output", self._relay_output)

    def _relay_output(self) -> None:
        for raw in self._process.stdout or ():
            if line := self.address.without_key(raw.decode(errors="replace").rstrip())[:2000]:
                self._last_lines.append(line[:500])
                log.info("vllm says", line=line)

    def check(self) -> None:
        if (status := self._process.poll()) is not None:
            self._relay.join(1)
            last_words = " | ".join(self._last_lines.copy())
            raise LoadError(f"vllm ended with {describe_exit(status)} while starting: {last_words}")

    def end_instance_with_it(self) -> None:
        """Has the instance exit when the server does. The worker then hands back its requests, and restarts both."""

        def wait() -> None:
            status = self._process.wait()
            if not self._is_stopping:
                log.error("vllm ended, so the instance does too", reason=describe_exit(status))
                os._exit(1)

        start_thread("vllm exit", wait)

    def stop(self) -> None:
        self._is_stopping = True
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._warden.communicate()
