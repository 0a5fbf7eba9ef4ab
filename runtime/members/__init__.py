"""Who is in the fleet: heartbeats, and the roll that spares most members of a large fleet from hearing them."""
