"""OpenAI's Files and Batch APIs, on the store and the runners of jobs."""
