"""What `training.check` does."""
