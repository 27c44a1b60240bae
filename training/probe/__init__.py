"""The linear probe: a second task for the training loop."""
