"""Who is in the fleet: heartbeats, and the bulletin that spares most members of a large fleet from hearing them."""
