"""`python -m open_clap` is the `open-clap` command. No import of the library leads here."""

from pkgutil import resolve_name

if __name__ == "__main__":
    resolve_name("training.cli.main:main")()
