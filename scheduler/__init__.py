"""Policies, which take the time as an argument and do no I/O, and the service that applies them."""
