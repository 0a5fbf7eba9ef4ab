"""Models for each framework, and a way to load one without a fleet."""
