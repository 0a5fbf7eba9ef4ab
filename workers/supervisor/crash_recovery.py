"""What a worker does about the requests that an instance held when it ended."""

from ...runtime.logs import log
from ...runtime.nats import jetstream
from ...runtime.nats.bus import retry
from ...runtime.nats.jetstream import Delivery
from ...runtime.process import spawn
from ...runtime.queue import dead_letters
from ...runtime.queue.envelope import open_envelope
from ...runtime.queue.queues import HAND_BACK, takes_turns
from ...runtime.role import Role
from ...runtime.telemetry import stats
from ...schemas.config.sequences import has_sequences
from ...schemas.errors import Code, InferenceError
from ...schemas.fleet.catalog import CRASHES_ALLOWED
from ...schemas.wire.tenants import tenant_in
from ..launch import Launch
from ..ledger import Holdings
from .unacknowledged import hand_back_unacknowledged

_MOST_QUARANTINED = 1024


def quarantine(role: Role, holdings: Holdings) -> str | None:
    """Quarantines what a crashed instance was running, so that each runs alone.

    Returns the culprit, once it is known.
    """
    me, crashes = role.catalog.me, 0
    for subject in holdings.running:
        key = Delivery.parse(subject).identity
        before = max(member.quarantined.get(key, 0) for member in (*role.catalog.view.members.values(), me))
        crashes = me.quarantined[key] = before + 1
    for key in list(me.quarantined)[:-_MOST_QUARANTINED]:
        del me.quarantined[key]
    return holdings.running[0] if crashes >= CRASHES_ALLOWED and len(holdings.running) == 1 else None


def hand_back(role: Role, launch: Launch, holdings: Holdings, killer: str | None, cause: str) -> None:
    spec, bus = launch.spec, role.bus
    if has_sequences(spec.config):
        # Steps stay with their router, which moves them or ends their sequences.
        return
    for subject in holdings.everything:
        if subject == killer:
            spawn(retry(lambda s=subject: _give_up_on(role, launch, Delivery.parse(s), cause), "end a request"))
        elif bus.send(subject, HAND_BACK):
            role.stats[spec.name, launch.version].row[stats.HANDED_BACK] += 1
    spawn(hand_back_unacknowledged(role, spec, spared={Delivery.parse(killer).sequence} if killer else set()))
    for lane in spec.lanes if takes_turns(spec) else ():
        bus.send(bus.names.turn(spec.name, lane))


async def _give_up_on(role: Role, launch: Launch, delivery: Delivery, cause: str) -> None:
    model, bus = launch.spec.name, role.bus
    if (stored := await _read(role, model, delivery)) is None:
        return
    envelope, body = open_envelope(stored.data, role.settings.reply_prefix)
    message = f"model '{model}' died {CRASHES_ALLOWED} times while running this request, last with {cause}"
    await dead_letters.keep(bus, stored, message)
    envelope.send_failure(bus, InferenceError(Code.INTERNAL, message))
    totals = role.stats[model, launch.version]
    totals.count_failure(Code.INTERNAL, tenant_in(body.get("tenant")), from_model=True)
    totals.row[stats.DEAD_LETTERS] += 1
    log.error("gave up on a request that kills its instance", model=model, request_id=envelope.id)

    async def delete() -> None:
        if await _read(role, model, delivery):
            await jetstream.delete(bus, bus.names.stream(model), delivery.sequence)

    # Retried by itself, or a silent broker would have the letter kept and counted twice.
    await retry(delete, "end a request")


async def _read(role: Role, model: str, delivery: Delivery) -> jetstream.Stored | None:
    """Reads a delivered request from the queue, unless the stream was recreated and its number is another's."""
    stored = await jetstream.read(role.bus, role.bus.names.stream(model), seq=delivery.sequence)
    return stored if stored and abs(stored.stored_at - delivery.stored_ns / 1e9) <= 1e-3 else None
