"""Tests that need no fleet, by the package that they test."""
