"""The argument parser that all commands use."""

import argparse
from typing import Any, NoReturn

from open_clap.errors import InputError


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `InputError`.

    It takes no abbreviations, which new flags break.
    """

    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(message)
