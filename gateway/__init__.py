"""Translates callers' protocols into queued requests and back."""
