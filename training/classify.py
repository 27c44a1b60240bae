"""`open-clap classify`, as `python -m` and torchrun need it spelt."""

from training.cli.main import main_as_module

if __name__ == "__main__":
    main_as_module("classify")
