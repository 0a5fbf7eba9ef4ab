"""The worker's own process, which starts instances, watches them and recovers from their crashes."""
