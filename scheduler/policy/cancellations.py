"""Remembers cancels, so that one holds whichever phase its request is in."""

# Close together, so that memory stays level under steady cancels.
_REMEMBER_SECONDS, _FORGET_SECONDS = 600.0, 630.0
_MOST_REMEMBERED = 100_000


class Cancellations:
    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def __contains__(self, reply: str) -> bool:
        return reply in self._since

    def __bool__(self) -> bool:
        return bool(self._since)

    def add(self, reply: str, now: float) -> None:
        self._since.setdefault(reply, now)
        if len(self._since) > _MOST_REMEMBERED or now - next(iter(self._since.values())) > _FORGET_SECONDS:
            newest = list(self._since.items())[-_MOST_REMEMBERED // 2 :]
            self._since = {reply: since for reply, since in newest if now - since <= _REMEMBER_SECONDS}
