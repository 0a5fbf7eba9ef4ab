"""OpenAI's HTTP API, as docs/openai-api.md describes it."""
