"""`response_cache`: answers that every instance of a model shares through Redis."""

from .queue_batcher import QueueBatcher


class CachingBatcher(QueueBatcher):
    pass
