"""The supervisor, and the process that it runs for each model instance."""
