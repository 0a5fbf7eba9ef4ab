"""Webhooks, which tell a caller that its job has ended."""
