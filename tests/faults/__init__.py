"""What a fleet does when its parts die, freeze or are overloaded."""
