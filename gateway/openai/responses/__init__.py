"""OpenAI's Responses API without stored state, as one chat generation."""
