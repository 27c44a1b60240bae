"""The run folder: settings, logs and checkpoints."""
