"""Text generation: the engine, other engines behind a proxy, and OpenAI's API."""
