"""A loaded model, and what its instance offers it."""
