"""The rule for every file that carries a `format_version`."""

from pathlib import Path

from open_clap.errors import InputError


def require_known_format(version: object, newest_known: int, path: str | Path) -> None:
    if not isinstance(version, int):
        raise ValueError(f"its format_version is {version!r}")
    if version > newest_known:
        raise InputError(
            f"{path} has format version {version}, and this open_clap reads up to "
            f"{newest_known}: upgrade open_clap"
        )
