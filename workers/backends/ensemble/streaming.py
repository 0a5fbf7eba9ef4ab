"""One request's way through an ensemble that has decoupled steps."""

import asyncio
from collections import deque

from ....runtime.process import first_of, spawn
from ....schemas.config.model_config import Config
from ....schemas.config.sequences import has_sequences
from ....schemas.config.steps import Step
from ....schemas.errors import InferenceError
from ...instance.record import Record
from ...model.nested_calls import NestedCalls
from ...model.outcomes import Result
from ...model.response_queue import Piece
from .pipeline import Pipeline, in_step
from .values import Values

# How many of a stream's responses go through the steps behind it at once.
_RESPONSES_AT_ONCE = 32


class StreamedRequest:
    def __init__(self, link: NestedCalls, config: Config, record: Record) -> None:
        self._link, self._config, self._record = link, config, record
        self._response_queue = record.request.response_queue

    async def run(self, stages: list[list[Step]]) -> None:
        values = await self._run_steps(stages[0], Values.given(self._config, [self._record]))
        if len(stages) > 1:
            await self._run_stream(stages[1:], values)
        self._response_queue.put(Piece(None if len(stages) > 1 else self._result(values), True))

    async def _run_steps(self, steps: list[Step], values: Values) -> Values:
        ends = asyncio.Queue[InferenceError | None]()
        Pipeline(self._link, steps, values, lambda _, error: ends.put_nowait(error)).start()
        try:
            if error := await ends.get():
                raise error
        except asyncio.CancelledError:
            values.of.clear()
            raise
        return values

    async def _run_stream(self, stages: list[list[Step]], values: Values) -> None:
        """Responses go through the rest of their stage side by side, and leave it in their order."""
        (source, *steps), deeper, record = stages[0], stages[1:], self._record
        try:
            (request,) = values.requests(source, self._link.callee(source.model, source.version), [record])
            # It has what is left of the ensemble's time.
            request.parameters = request.parameters | {"timeout": 0}
            call = self._link.call(source.model, source.version, request, [record], is_stream=True, blocks=False)
        except InferenceError as error:
            raise in_step(source, error) from None
        later = (step for stage in (steps, *deeper) for step in stage)
        if record.step and self._has_sequences(source) and not any(map(self._has_sequences, later)):
            # The model may keep this stream open until it has had the rest of the sequence. No later one needs order.
            self._response_queue.release_sequence()
        started: deque[asyncio.Task[Values]] = deque()
        line: asyncio.Queue[asyncio.Task[Values] | None] = asyncio.Queue(_RESPONSES_AT_ONCE)
        failure: InferenceError | None = None

        async def read() -> None:
            nonlocal failure
            async for outcome, _ in self._link.producer.stream(call):
                if isinstance(outcome, InferenceError):
                    failure = in_step(source, outcome)
                    break
                if outcome and outcome.outputs:
                    (own := values.copy()).add(source, {record: outcome})
                    started.append(spawn(self._run_steps(steps, own)))
                    await line.put(started[-1])
            await line.put(None)
            await asyncio.Future()

        async def keep_alive() -> None:
            """A later step, or the caller, may hold the reading up. Each has a limit of its own."""
            while call.stream_reader:
                await asyncio.sleep(self._link.bus.settings.stall_timeout / 4)
                call.stream_reader.say_still_reading()

        async def pass_on() -> None:
            while task := await line.get():
                done = await task
                started.popleft()
                await (self._run_stream(deeper, done) if deeper else self._send(self._result(done)))
            if failure:
                raise failure

        try:
            await first_of(read(), pass_on(), keep_alive())
        finally:
            self._link.release(call)
            for task in started:
                task.cancel()
            await asyncio.gather(*started, return_exceptions=True)

    def _has_sequences(self, step: Step) -> bool:
        """Whether a step's model has sequences. One that is not there may."""
        spec = (self._link.catalog.view.specs or {}).get(step.model)
        return spec is None or has_sequences(spec.config)

    async def _send(self, result: Result) -> None:
        while self._response_queue.is_full:
            has_room = asyncio.Event()
            self._response_queue.on_room = has_room.set
            await has_room.wait()
        self._response_queue.put(Piece(result, False))

    def _result(self, values: Values) -> Result:
        return values.take_results(self._config, [self._record])[0]
