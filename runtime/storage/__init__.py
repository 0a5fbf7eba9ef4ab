"""Models' files: repositories in folders and buckets, local copies and uploads."""
