"""Takes requests through steps that each answer once. Those whose answers come together go on together."""

import asyncio
from collections.abc import Callable
from functools import partial

from ....schemas.config.steps import Step
from ....schemas.errors import InferenceError
from ....schemas.wire.messages import Answer
from ...instance.record import Record
from ...model.nested_calls import NestedCalls
from .values import Values

# Told of requests that have been through every step, or that have failed with an error.
OnEnd = Callable[[list[Record], InferenceError | None], None]


class Pipeline:
    def __init__(self, link: NestedCalls, steps: list[Step], values: Values, on_end: OnEnd) -> None:
        """A request goes no further once it has been taken out of `values`, as one that fails is."""
        self._link, self._steps, self._values, self._on_end = link, steps, values, on_end
        self._made = {name for step in steps for name in step.outputs.values()}

    def start(self) -> None:
        """`on_end` is never called from within it."""
        asyncio.get_running_loop().call_soon(self._advance, self._steps, list(self._values.of))

    def _advance(self, steps: list[Step], records: list[Record]) -> None:
        """Starts each of these steps for the requests that have its inputs. With no steps, some may be at the end."""
        for step in steps:
            if ready := self._having({*step.inputs.values()}, records):
                self._call(step, ready)
        if not steps and (done := self._having(self._made, records)):
            self._on_end(done, None)

    def _having(self, names: set[str], records: list[Record]) -> list[Record]:
        of = self._values.of
        return [record for record in records if record in of and names <= of[record].keys()]

    def _call(self, step: Step, records: list[Record]) -> None:
        try:
            requests = self._values.requests(step, self._link.callee(step.model, step.version), records)
            self._link.call_each(step.model, step.version, requests, records, partial(self._hear, step))
        except InferenceError as error:
            self._fail(step, records, error)

    def _hear(self, step: Step, outcomes: dict[Record, Answer | InferenceError]) -> None:
        of, answers = self._values.of, dict[Record, Answer]()
        for record, outcome in outcomes.items():
            if isinstance(outcome, InferenceError):
                self._fail(step, [record], outcome)
            elif record in of:
                answers[record] = outcome
        self._values.add(step, answers)
        made = {*step.outputs.values()}
        self._advance([other for other in self._steps if not made.isdisjoint(other.inputs.values())], [*answers])

    def _fail(self, step: Step, records: list[Record], error: InferenceError) -> None:
        """Their other steps are cancelled when they have been answered."""
        failure = in_step(step, error)
        if failed := [record for record in records if self._values.of.pop(record, None) is not None]:
            self._on_end(failed, failure)


def in_step(step: Step, error: InferenceError) -> InferenceError:
    return error.within(f"step '{step.model}' failed: ")
