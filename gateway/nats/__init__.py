"""What a gateway serves on NATS: calls, the permission set's producers, and questions about the fleet."""
