"""The KV cache, text and requests to generate."""
