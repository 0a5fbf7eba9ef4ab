"""What an instance needs to serve any backend that generates text."""
