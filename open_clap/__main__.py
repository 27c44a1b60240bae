"""`python -m open_clap` is the `open-clap` command."""

from open_clap.commands.main import main

if __name__ == "__main__":
    main()
