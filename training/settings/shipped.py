"""The folders of configs and job scripts that come with the package."""

from pathlib import Path


def shipped_folder(name: str) -> Path:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, a checkout beside it.
    return package / name if (package / name).is_dir() else package.parent / name
