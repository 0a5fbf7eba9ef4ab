"""What reads a fleet's traces, metrics, page and diagnosis."""
