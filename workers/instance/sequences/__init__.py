"""An instance's side of sequences. See docs/sequences.md."""
