"""The connection to NATS, and the JetStream calls that a fleet makes."""
