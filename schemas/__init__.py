"""Messages, tensors, model configuration, names and errors. Nothing here does I/O."""
