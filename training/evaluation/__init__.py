"""Retrieval, zero-shot and probe metrics, for training and for the commands alike."""
