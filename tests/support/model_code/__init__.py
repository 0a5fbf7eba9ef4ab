"""Files that become a model's model.py."""
