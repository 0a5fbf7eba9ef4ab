"""The summary of a fleet that `inferfleet status` and the page show."""
