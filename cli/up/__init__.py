"""`inferfleet up`: a whole fleet on one machine, brokers included."""
