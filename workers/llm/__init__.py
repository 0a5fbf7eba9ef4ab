"""Text generation. `batcher` takes requests for any `Generator`; the rest is the engine of the llm backend."""
