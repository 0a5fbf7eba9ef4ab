"""What a fleet knows about itself: its models, its members and its load."""
