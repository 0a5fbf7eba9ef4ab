"""Webhooks and batches. They share one fleet, in that order: the last test of batches leaves it a short retention."""
