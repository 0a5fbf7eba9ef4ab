"""Feeds an NVIDIA GPU, in the same way for every backend that can be given device memory."""
