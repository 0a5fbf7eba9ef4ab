"""Runs an instance in its model's own Python environment."""
