"""Constrained decoding, on llguidance."""
