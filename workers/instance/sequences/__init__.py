"""An instance's side of sequences. See docs/reference/sequences.md."""
