"""The project's own rules and tools."""
