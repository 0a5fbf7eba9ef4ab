"""Model configuration: Triton's config.pbtxt, what makes one wrong, and what follows from it."""
