"""Jobs: requests that are stored, and run later through the same routes as live ones."""
