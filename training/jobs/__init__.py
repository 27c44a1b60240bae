"""What the evaluation commands do, for one model or for each of a run's checkpoints."""
