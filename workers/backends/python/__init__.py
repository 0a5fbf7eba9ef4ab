"""Triton's Python backend."""
