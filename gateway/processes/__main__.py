"""Runs one of a gateway's processes. Its settings come on standard input.

Its arguments are the word `gateway`, for process lists, the scheme of NATS's URL, and its pipe's descriptor.
"""

import asyncio
import pickle
import socket
import sys

import uvloop

from ...runtime.process import StartError, prepare_role, stop_signal, unless_stopped


async def _run(end: socket.socket) -> None:
    from ...runtime.logs import configure_logs
    from ...runtime.telemetry.tracing import flush_traces
    from .child import GatewayProcess

    start = pickle.load(sys.stdin.buffer)
    configure_logs(start.settings, role="gateway", process=start.row)
    stop = stop_signal()
    process = GatewayProcess(start, end, stop.set)
    try:
        await unless_stopped(process.run(), stop)
    finally:
        await process.stop()
        flush_traces()


if __name__ == "__main__":
    _, _, scheme, descriptor = sys.argv
    prepare_role(scheme)
    try:
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.run(_run(socket.socket(fileno=int(descriptor))))
    except StartError as error:
        sys.exit(f"inferfleet gateway: {error}")
