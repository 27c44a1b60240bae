"""Files behind URLs and commands."""
