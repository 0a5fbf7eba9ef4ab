"""A model's queue, and what goes with a queued request: answers, tickets, dead letters and its caller."""
