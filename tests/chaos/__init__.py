"""Traffic through a fleet while its parts are killed and frozen. Run a long one with: make chaos"""
