"""What callers see over HTTP, gRPC and NATS, and who may call."""
