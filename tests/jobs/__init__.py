"""Jobs, with real brokers and roles."""
