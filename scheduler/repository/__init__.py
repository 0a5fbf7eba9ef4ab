"""Reads the model repositories, and keeps the catalog and the queues in step with them."""
