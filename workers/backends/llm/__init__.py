"""The `llm` backend: our own engine for text generation."""
