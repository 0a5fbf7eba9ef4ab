"""What an instance notes and reports about itself."""
