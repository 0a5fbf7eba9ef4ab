"""Policies, the repository and diagnosis."""
