"""Which member tends the queues. Each decides for itself from what it has heard, so there is nothing to agree on."""

from collections.abc import Iterable, Mapping

from ...schemas.fleet.catalog import Member

# Two missed heartbeats, which leaves time to take over within three seconds.
SILENT_SECONDS = 2.2


def _rank(member: Member) -> tuple[bool, float, str]:
    """Orders members: schedulers before workers, then the older first, so that a newcomer displaces no equal."""
    return member.role != "scheduler", member.started_at, member.id


def leads_from(me: Member, members: Iterable[Member], heard_at: Mapping[str, float]) -> float:
    """When `me` takes over, unless it hears again from someone ahead of it."""
    ahead = [member for member in members if member.role in ("scheduler", "worker") and _rank(member) < _rank(me)]
    return max((heard_at[member.id] + SILENT_SECONDS for member in ahead if member.id in heard_at), default=0.0)
