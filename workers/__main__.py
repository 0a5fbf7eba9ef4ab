"""How a supervisor starts an instance: `python -m inferfleet.workers CONTROL_FD LEDGER_FD`."""

import json
import os
import signal
import socket
import sys
import traceback

from ..runtime.process import prepare_role
from .launch import Launch
from .ledger import Ledger


def main() -> None:
    # Ctrl-C reaches the whole process group, and the supervisor decides what follows.
    signal.signal(signal.SIGINT, lambda *_: None)
    descriptors = [int(argument) for argument in sys.argv[1:3]]
    del sys.argv[1:]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    control = socket.socket(fileno=descriptors[0])
    control.setblocking(True)
    with control.makefile("rb") as lines:
        launch = Launch.parse(json.loads(lines.readline()))
    prepare_role(launch.settings.nats_url)
    from .instance import serve

    serve(launch, control, Ledger(descriptors[1]))


if __name__ == "__main__":
    # Threads that a model started must not keep a finished instance alive, so it leaves by os._exit.
    try:
        main()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
