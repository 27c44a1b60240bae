"""The command tree: each command parses, calls and prints. Nothing here imports torch."""
