"""The `open-clap` command. Only `main` is imported before the arguments are known."""
