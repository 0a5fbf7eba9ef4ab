"""How closely a sweeper follows its queue."""

from ...runtime.queue.queues import QueueState

# An instance that holds a request ends it itself. Staying this far behind spares its caller a second answer.
PASS_SECONDS = 0.05
# Most requests of a served model are gone by this age, and reading those too would double the broker's work.
READ_AGE_SECONDS = 0.2
# For one round trip. The broker cuts off a connection for which it has 64 MB waiting.
_MOST_AT_ONCE, _MOST_BYTES_AT_ONCE = 64, 1 << 20


def at_once(state: QueueState) -> int:
    """How many of a queue's requests to read in one round trip."""
    return min(_MOST_AT_ONCE, _MOST_BYTES_AT_ONCE // max(1, state.mean_bytes) + 1)
