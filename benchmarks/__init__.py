"""Speed and memory measurements. Run them from the top of a checkout."""
