"""What every role runs on: the broker connection, queues, the catalog, logs and metrics."""
