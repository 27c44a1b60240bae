"""The trainer. Its commands are run as modules: `python -m training.main`."""
