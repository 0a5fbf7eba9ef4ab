"""Configurations, messages, names and tensors."""
