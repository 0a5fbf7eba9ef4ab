"""What the tests share: real brokers and roles, small models, and callers."""
