"""Has two batches under way on a GPU or a pool of threads, so that one is assembled while the other computes.

Each has a thread that gathers it, waits for it and scatters it. Both are launched on the loading thread, because
frameworks keep their handles and tuned kernels by thread, and that one has been warmed up.
"""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ...schemas.wire.messages import Request
from ..ledger import BUSY_SINCE, Ledger
from .loaded import DeviceAccess, Model
from .outcomes import Execution


class Overlap(DeviceAccess):
    def __init__(self, model: Model, ledger: Ledger, to_loading_thread: Callable[[Callable[[], None]], None]) -> None:
        self._model, self._ledger, self._to_loading_thread = model, ledger, to_loading_thread
        self._threads = ThreadPoolExecutor(2, "batch")
        self._under_way = deque[tuple[asyncio.Future[list[Execution]], Callable[[list[Execution]], None]]]()
        self._free_at = 0.0
        # Each batch holds one of the two places. One that must be alone takes both, in its turn.
        self._places, self._turn = threading.Semaphore(2), threading.Lock()

    def start(self, requests: list[Request], finish: Callable[[list[Execution]], None]) -> None:
        """On the event loop. Batches finish in the order in which they started."""
        if not self._under_way:
            self._ledger.vitals[BUSY_SINCE] = time.monotonic()
        running = asyncio.get_running_loop().run_in_executor(self._threads, self._execute, requests)
        self._under_way.append((running, finish))
        running.add_done_callback(self._finish_in_order)

    def _execute(self, requests: list[Request]) -> list[Execution]:
        with self._places:
            return self._model.execute(requests, self)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        self._places.release()
        with self._turn:
            self._places.acquire()
            self._places.acquire()
        try:
            yield
        finally:
            self._places.release()

    def launch(self, run: Callable[[Any], Any], batch: Any) -> Any:
        launched = Future[Any]()

        def work() -> None:
            try:
                launched.set_result(run(batch))
            except BaseException as error:
                launched.set_exception(error)

        self._to_loading_thread(work)
        return launched.result()

    def _finish_in_order(self, _: object) -> None:
        while self._under_way and self._under_way[0][0].done():
            running, finish = self._under_way.popleft()
            self._ledger.vitals[BUSY_SINCE] = time.monotonic() if self._under_way else 0
            executions = [after(self._free_at, execution) for execution in running.result()]
            self._free_at = max(self._free_at, executions[-1].ran)
            finish(executions)


def after(free_at: float, execution: Execution) -> Execution:
    """Until the GPU was free the batch was only waiting, and what was done for it meanwhile cost no time."""
    began = min(free_at, execution.ran)
    return execution._replace(
        started=max(execution.started, began),
        gathered=max(execution.gathered, began),
        staging_seconds=execution.gathered - execution.started,
    )
