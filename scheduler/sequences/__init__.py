"""Routes each sequence's steps to the instance that owns it. See docs/sequences.md."""
