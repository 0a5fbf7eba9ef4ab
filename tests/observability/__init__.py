"""Logs, metrics, traces and the fleet's status."""
