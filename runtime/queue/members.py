"""Names for the steps of a pack, so that each is counted, and blamed for a crash, by itself."""

from collections.abc import Iterable

from ..nats.jetstream import Delivery


def member_subjects(ack_subject: str, places: Iterable[int]) -> list[str]:
    """Acknowledgement subjects, as if each step were stored a nanosecond after the last. Nothing is sent to them."""
    stored_ns = Delivery.parse(ack_subject).stored_ns
    before, _, after = ack_subject.rpartition(f".{stored_ns}.")
    return [f"{before}.{stored_ns + place}.{after}" for place in places]
