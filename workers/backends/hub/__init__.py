"""The `hub` backend: embedders, rerankers, classifiers and Whisper, in the Hugging Face hub's format."""
