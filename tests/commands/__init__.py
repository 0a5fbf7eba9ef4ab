"""The command line: `up`, `check`, `bench` and `doctor`."""
