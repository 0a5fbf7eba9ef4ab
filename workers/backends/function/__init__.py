"""The `function` backend: a plain Python function or class, called with JSON."""
