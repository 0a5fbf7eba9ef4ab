"""More models than memory: measuring instances, and waking and evicting them."""
