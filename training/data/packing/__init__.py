"""What `training.pack` does."""
