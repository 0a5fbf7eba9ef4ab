"""Which member tends the queues. Each decides for itself from what it has heard, so there is nothing to agree on."""

from collections.abc import Iterable, Mapping

from ...schemas.fleet.catalog import Member

# Two missed heartbeats, which leaves time to take over within three seconds.
SILENT_SECONDS = 2.2


def leads_from(me: Member, members: Iterable[Member], heard_at: Mapping[str, float]) -> float:
    """When `me` takes over, unless it hears again from someone ahead of it."""
    ahead = [member for member in members if member.may_lead and member.rank < me.rank]
    return max((heard_at[member.id] + SILENT_SECONDS for member in ahead if member.id in heard_at), default=0.0)
