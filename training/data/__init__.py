"""From sources, through one global order, to batches."""
