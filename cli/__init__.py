"""The `inferfleet` command, and the fleet that `up` runs."""
