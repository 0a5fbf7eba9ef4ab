"""Triton's protocol extensions, for HTTP and gRPC alike."""
