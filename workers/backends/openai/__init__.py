"""The `openai` and `vllm` backends: an OpenAI-compatible engine behind the queue."""
