"""What a fleet keeps in Redis: sequences and cached responses."""
