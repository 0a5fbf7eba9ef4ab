"""One request's way through an ensemble's steps."""

import asyncio
from collections import deque
from typing import NamedTuple

from ....client.call import Call
from ....runtime.process import first_of, spawn
from ....schemas.config.model_config import Config, fits, model_dims
from ....schemas.config.sequences import has_sequences
from ....schemas.config.steps import Step
from ....schemas.errors import InferenceError
from ....schemas.wire.messages import Answer, Parameters, Request
from ....schemas.wire.tensor import Tensor
from ...instance.record import Record
from ...model.nested_calls import NestedCalls
from ...model.outcomes import Result
from ...model.response_queue import Piece

# How many of a stream's responses go through the steps behind it at once.
_RESPONSES_AT_ONCE = 32


class _Value(NamedTuple):
    tensor: Tensor
    # Whether its first dimension is a batch.
    is_batched: bool

    def as_tensor(self, name: str, dims: list[int] | None, batches: bool) -> Tensor:
        """Between a model that batches and one that does not, a batch of one row is added or taken off."""
        shape = self.tensor.shape
        if dims is not None and batches != self.is_batched:
            if batches and fits(shape, dims):
                shape = (1, *shape)
            elif not batches and not fits(shape, dims) and shape[:1] == (1,):
                shape = shape[1:]
        return Tensor(name, self.tensor.datatype, shape, self.tensor.data)


# By the ensemble's names. An optional input that was not given is None.
_Values = dict[str, _Value | None]


class Pipeline:
    def __init__(self, link: NestedCalls, config: Config, record: Record) -> None:
        self._link, self._config, self._job, self._response_queue = link, config, record, record.request.response_queue
        self._batches = bool(config["max_batch_size"])
        self._parameters = {name: value for name, value in record.request.parameters.items() if name != "timeout"}
        # As in Triton, an answer names its sequence.
        self._sequence: Parameters | None = None
        if sequence_id := self._parameters.get("sequence_id"):
            flags = {flag: self._parameters.get(flag, False) for flag in ("sequence_start", "sequence_end")}
            self._sequence = {"sequence_id": sequence_id, **flags}

    async def run(self, stages: list[list[Step]]) -> None:
        values: _Values = dict.fromkeys(tensor["name"] for tensor in self._config["input"])
        values.update({tensor.name: _Value(tensor, self._batches) for tensor in self._job.request.inputs})
        await self._run_steps(stages[0], values)
        if len(stages) > 1:
            await self._run_stream(stages[1:], values)
        self._response_queue.put(Piece(None if len(stages) > 1 else self._result(values), True))

    async def _run_steps(self, steps: list[Step], values: _Values) -> _Values:
        """Each starts as soon as its inputs are there."""
        running: dict[asyncio.Future[Answer], tuple[Step, Call, bool]] = {}
        try:
            while steps or running:
                for step in [step for step in steps if all(map(values.__contains__, step.inputs.values()))]:
                    steps = [other for other in steps if other is not step]
                    call, batches = self._call(step, values, is_stream=False)
                    running[call.answer] = (step, call, batches)
                if len(running) > 1:
                    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for answer in [answer for answer in running if answer.done() or len(running) == 1]:
                    step, call, batches = running[answer]
                    try:
                        values.update(_outputs_of(step, await answer, batches))
                    except InferenceError as error:
                        raise _in_step(step, error) from None
                    self._link.release(running.pop(answer)[1])
        finally:
            for _, call, _ in running.values():
                self._link.release(call)
        return values

    async def _run_stream(self, stages: list[list[Step]], values: _Values) -> None:
        """Responses go through the rest of their stage side by side, and leave it in their order."""
        (source, *steps), deeper = stages[0], stages[1:]
        call, batches = self._call(source, values, is_stream=True)
        later = (step for stage in (steps, *deeper) for step in stage)
        if self._job.step and self._has_sequences(source) and not any(map(self._has_sequences, later)):
            # The model may keep this stream open until it has had the rest of the sequence. No later one needs order.
            self._response_queue.release_sequence()
        started: deque[asyncio.Task[_Values]] = deque()
        line: asyncio.Queue[asyncio.Task[_Values] | None] = asyncio.Queue(_RESPONSES_AT_ONCE)
        failure: InferenceError | None = None

        async def read() -> None:
            nonlocal failure
            async for outcome, _ in self._link.producer.stream(call):
                if isinstance(outcome, InferenceError):
                    failure = _in_step(source, outcome)
                    break
                if outcome and outcome.outputs:
                    started.append(spawn(self._run_steps(steps, values | _outputs_of(source, outcome, batches))))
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

    def _call(self, step: Step, values: _Values, *, is_stream: bool) -> tuple[Call, bool]:
        """Also returns whether the step's model batches."""
        try:
            callee = self._link.callee(step.model, step.version)
            batches, dims = bool(callee.config["max_batch_size"]), callee.input_dims
            inputs = [
                value.as_tensor(own, dims.get(own), batches)
                for own, name in step.inputs.items()
                if (value := values[name])
            ]
            request = Request(inputs, self._job.request.id, tuple(step.outputs), self._parameters)
            call = self._link.call(step.model, step.version, request, [self._job], is_stream=is_stream, blocks=False)
        except InferenceError as error:
            raise _in_step(step, error) from None
        return call, batches

    def _result(self, values: _Values) -> Result:
        outputs = {tensor["name"]: tensor for tensor in self._config["output"]}
        return Result(
            [
                value.as_tensor(name, model_dims(self._config, outputs[name])[self._batches :], self._batches)
                for name in self._job.request.outputs
                if (value := values[name])
            ],
            self._sequence,
        )


def _outputs_of(step: Step, answer: Answer, is_batched: bool) -> _Values:
    given = {tensor.name: _Value(tensor, is_batched) for tensor in answer.outputs}
    return {name: given.get(own) for own, name in step.outputs.items()}


def _in_step(step: Step, error: InferenceError) -> InferenceError:
    # Its call holds it, and its frames hold the call.
    error.__traceback__ = None
    return InferenceError(error.code, f"step '{step.model}' failed: {error.message}")
