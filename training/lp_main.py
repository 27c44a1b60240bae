"""`training.linear_probe`, under LAION-CLAP's name for it."""

from training.command import run_command
from training.linear_probe import main

if __name__ == "__main__":
    run_command(main)
