"""Language models, engines and their callers."""
