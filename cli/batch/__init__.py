"""`inferfleet batch`: scores a file through a model of a running fleet."""
