"""OpenAI's HTTP API, as docs/reference/openai-api.md describes it."""
