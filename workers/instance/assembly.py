"""Puts an instance's loop together from the parts that its model needs. Only those are imported."""

from collections.abc import Callable
from functools import partial

from ...schemas.config.padding import pads
from ...schemas.config.sequences import has_sequences, is_iterative
from ...schemas.wire.generation import generates_text
from ..ledger import Ledger
from ..model.loaded import Model
from .batches import ByRows, DynamicBatches
from .intake import Intake
from .loop import Loop, Stage, Work
from .permit import Permit
from .queue_source import QueueSource
from .record import WAITING
from .replies import Replies
from .table import RequestTable


def assemble(model: Model, ledger: Ledger, execute: Callable[[Work], None]) -> Loop:
    loop = _with_source_and_policy(model, ledger, execute)
    if loop.launch.is_limited:
        permit = loop.permit = Permit(model.host.tell_supervisor, loop.wake)
        loop.on_step.append(lambda _: permit.end_step(bool(loop.batches)))
    return loop


def _with_source_and_policy(model: Model, ledger: Ledger, execute: Callable[[Work], None]) -> Loop:
    table, config = RequestTable(), model.config
    wait: Stage = partial(table.move, state=WAITING)
    if has_sequences(config):
        from .sequences.replies import StepReplies
        from .sequences.slots import SlotBatches
        from .sequences.source import RouterSource

        loop = Loop(model, ledger, table, replies := StepReplies(model, ledger.stats, table), execute)
        loop.source, loop.policy = RouterSource(loop, replies, wait), SlotBatches(loop)
        return loop

    loop = Loop(model, ledger, table, Replies(model, ledger.stats, table), execute)
    intake = Intake(loop, wait)
    source = loop.source = QueueSource(loop, intake)
    if generates_text(config):
        from ..generation.policy import Generations

        loop.policy = generations = Generations(loop, source, wait)
        intake.next_stage = generations.prepare
        return loop
    if is_iterative(config):
        from .iterative import IterativeBatches

        loop.policy = iterative = IterativeBatches(loop, source, wait)
        intake.next_stage = iterative.check
        return loop
    if pads(config):
        from .by_length import ByLength

        sizing = ByLength(loop, source, wait)
        intake.next_stage = sizing.measure
    else:
        sizing = ByRows(loop)
    loop.policy = DynamicBatches(loop, source, sizing)
    if config.get("response_cache", {}).get("enable") and loop.bus.settings.cache_bytes:
        from .cache import CacheStage

        intake.next_stage = CacheStage(loop, source, intake.next_stage).look_up
    return loop
