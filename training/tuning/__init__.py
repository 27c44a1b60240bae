"""Which weights are trained, and how: initialisers, freezing and LoRA."""
