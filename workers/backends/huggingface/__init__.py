"""What the backends `llm` and `hub` share: their libraries, and a model's files."""
