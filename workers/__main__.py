"""How a worker starts a template: `python -m inferfleet.workers template FRAMEWORK NATS_SCHEME SOCKET_FD`.

An instance that has moved into its model's own Python environment starts again here, with `instance CONTROL_FD
LEDGER_FD LAUNCH_FD`.
"""

import json
import os
import socket
import sys
import traceback
from typing import NoReturn

import msgspec

from ..runtime.process import die_with_parent, prepare_role
from ..runtime.telemetry.tracing import flush_traces
from ..schemas.config.model_config import environment_of, runs_python
from ..schemas.errors import ConfigError, LoadError
from .launch import Launch
from .ledger import Ledger
from .template import await_instance, take_identity


def main() -> None:
    has_moved, arguments = sys.argv[1] == "instance", sys.argv[2:]
    del sys.argv[1:]
    if has_moved:
        descriptors = list(map(int, arguments))
    else:
        descriptors = await_instance(arguments[0], arguments[1], socket.socket(fileno=int(arguments[2])))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    control = socket.socket(fileno=descriptors[0])
    control.setblocking(True)
    with open(descriptors[2], "rb") if has_moved else control.makefile("rb") as lines:
        if not (line := lines.readline()):
            return
    told = json.loads(line)
    launch = msgspec.convert(told["launch"], Launch)
    config = launch.spec.config
    if has_moved:
        prepare_role(launch.settings.nats_url)
    else:
        die_with_parent(told["worker"])
        take_identity(told["variables"])
        if runs_python(config) and (path := environment_of(config, launch.folder)):
            try:
                _move_into(path, launch.folder, line, descriptors)
            except (LoadError, OSError) as error:
                reason = launch.spec.locate(ConfigError("parameters", f"EXECUTION_ENV_PATH: {error}"))
                control.sendall(json.dumps({"error": reason}).encode() + b"\n")
                return
    from .instance.process import serve

    serve(launch, control, Ledger(descriptors[1]))
    flush_traces()


def _move_into(environment: str, model_folder: str, launch_line: bytes, descriptors: list[int]) -> NoReturn:
    """The process keeps its id, so its supervisor sees no change."""
    import tempfile

    from .envs.environment import command_for

    command = command_for(environment, model_folder)
    with tempfile.TemporaryFile() as launch:
        launch.write(launch_line)
        launch.flush()
        launch.seek(0)
        passed = [*descriptors, launch.fileno()]
        for descriptor in passed:
            os.set_inheritable(descriptor, True)
        os.execve(command.arguments[0], [*command.arguments, "instance", *map(str, passed)], command.variables)


if __name__ == "__main__":
    # Threads that a model started must not keep a finished instance alive, so it leaves by os._exit.
    try:
        main()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
