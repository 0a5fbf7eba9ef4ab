"""The command line's arithmetic and flags."""
