"""The run folder and its checkpoints: saving, restoring, and what is kept."""
