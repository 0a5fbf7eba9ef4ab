"""Writes a chat as a prompt, and reads reasoning and tool calls from the answer."""
