"""Lets a decoupled model's next step start while the stream of the one before is still open.

A step is detached from its sequence: it is recorded as applied, and goes on as a mere stream. That happens only once
another step waits behind it. Until then it stays its router's, and its sequence is not idle.
"""

from ..loop import Loop
from ..record import STREAMING
from .replies import StepReplies, step_of


def detach_followed_steps(loop: Loop, replies: StepReplies, _now: float) -> None:
    for record in loop.table.in_state(STREAMING):
        step = step_of(record)
        if step.is_detached or not step.is_followed or record.request.response_queue.holds_sequence:
            continue
        # A sequence may always keep one stream, or one that uses a single sender could never go on.
        if not (step.sequence.open_streams and loop.streams.are_full):
            replies.detach(record)
