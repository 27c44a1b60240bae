"""Faster forms of the model's costliest steps, each beside its plain PyTorch reference."""
