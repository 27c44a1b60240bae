"""`open-clap probe`, under LAION-CLAP's name for it."""

from training.cli.main import main_as_module

if __name__ == "__main__":
    main_as_module("probe")
