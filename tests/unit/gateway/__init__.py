"""Keys, HTTP/2 and OpenAI's bodies."""
