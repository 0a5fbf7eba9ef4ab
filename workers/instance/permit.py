"""An instance's side of the rate limiter: it asks its supervisor for a turn before each batch.

Requests stay in the table meanwhile, so they end at their deadlines, can be cancelled, and are joined by later ones.
Each message gives up the last turn. So one message both ends a turn and asks for the next, and no other instance can
get in between against the priorities.
"""

import itertools
from collections.abc import Callable
from typing import Any


class Permit:
    def __init__(self, tell_supervisor: Callable[[dict[str, Any]], None], wake: Callable[[], None]) -> None:
        self._tell_supervisor, self._wake, self._numbers = tell_supervisor, wake, itertools.count(1)
        # Of the turn that it has asked for, or 0. A grant names it, since it may cross a message that withdraws it.
        self._number = 0
        self._is_wanted = self._is_granted = self._is_used = False

    def ask(self) -> bool:
        """Whether a batch may start. A step in which the policy does not ask gives the turn up."""
        self._is_wanted = True
        return self._is_granted

    def hear_grant(self, number: int) -> None:
        if number == self._number:
            self._is_granted = True
            self._wake()

    def end_step(self, is_running: bool) -> None:
        is_wanted, self._is_wanted = self._is_wanted, False
        if is_running:
            self._is_granted, self._is_used = False, True
        elif self._is_used or is_wanted != bool(self._number):
            self._number = next(self._numbers) if is_wanted else 0
            self._is_granted = self._is_used = False
            self._tell_supervisor({"wants_turn": self._number})
