"""`allow_ragged_batch`, `batch_input` and `batch_output`."""

from .config import Config


def check_ragged(config: Config) -> None:
    """Raises ConfigError."""
