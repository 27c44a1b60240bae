"""Retrieval and zero-shot metrics."""
