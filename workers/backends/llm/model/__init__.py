"""Loads a Hugging Face model, and runs it over the paged KV cache."""
