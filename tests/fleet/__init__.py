"""What a healthy fleet does: loading, batching, sequences, ensembles, caching and scaling."""
