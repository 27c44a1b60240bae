"""What a run learns: contrastive pretraining, or a probe."""
