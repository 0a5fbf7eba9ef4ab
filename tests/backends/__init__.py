"""Each backend, against its own framework."""
