"""The process of one model instance: from a delivered message to its answer."""
