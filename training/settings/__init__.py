"""The settings of a run, and how flags and YAML files set them. `--help` imports no torch."""
