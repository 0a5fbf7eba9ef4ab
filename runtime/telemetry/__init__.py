"""What a fleet measures: counters, metrics, its recent history and traces."""
