"""Ends the queued requests that no instance will run."""
