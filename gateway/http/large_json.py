"""Reads and writes large JSON in a process of its own.

A parser holds the interpreter until it has finished, so even on a thread it would stall every other caller.
"""

import asyncio
import contextlib
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from msgspec.structs import replace

from ...schemas.errors import Code, InferenceError
from ...schemas.wire.messages import Answer

# Beyond these, the work takes about as long as a process takes to start: 4 MB of text, or a million FP32 values.
LARGE_TEXT_BYTES = LARGE_TENSOR_BYTES = 4 << 20
T = TypeVar("T")
# Each waits for one process, which may take twenty times its text's size in memory.
_threads = ThreadPoolExecutor(2, "large json")
# Jobs come a window at a time, and a live request would wait behind them all. So they get one of the threads.
_background_turn = asyncio.Lock()


async def run_apart(work: Callable[..., T], *arguments: Any, is_background: bool = False) -> T:
    """Calls a function of this package in a new process, and returns its result or raises its InferenceError."""
    async with _background_turn if is_background else contextlib.nullcontext():
        outcome = await asyncio.get_running_loop().run_in_executor(_threads, _run, work, arguments)
    if isinstance(outcome, InferenceError):
        raise outcome
    return outcome


async def read_json(read: Callable[..., T], text: bytes, *arguments: Any, is_background: bool = False) -> T:
    """Calls `read` on the text: here if that is short, and otherwise apart."""
    if len(text) > LARGE_TEXT_BYTES:
        return await run_apart(read, text, *arguments, is_background=is_background)
    return read(text, *arguments)


def detached(answer: Answer) -> Answer:
    """A copy that can be passed to `run_apart`, which takes no views of shared memory."""
    return replace(answer, outputs=[replace(tensor, data=bytes(tensor.data)) for tensor in answer.outputs])


def _run(work: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    command = [sys.executable, "-P", "-m", __name__]
    try:
        # A group of its own, since Ctrl-C asks the gateway to finish its requests.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as process:
            assert process.stdin and process.stdout
            pickle.dump((work, arguments), process.stdin)
            process.stdin.close()
            return pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        why = f"the gateway's process for large JSON failed, perhaps for lack of memory ({error})"
        return InferenceError(Code.RESOURCE_EXHAUSTED, f"{why}; send large tensors as binary data")


def _serve() -> None:
    work, arguments = pickle.load(sys.stdin.buffer)
    try:
        outcome = work(*arguments)
    except InferenceError as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)


if __name__ == "__main__":
    _serve()
