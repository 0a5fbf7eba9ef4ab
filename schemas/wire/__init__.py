"""What travels between callers and the fleet: requests, answers, tensors, subjects and their limits."""
