"""Decisions, as functions of a state and the time. Nothing here does I/O."""
