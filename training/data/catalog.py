"""Open the sources that `--train-data` and `--val-data` name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from open_clap.errors import InputError
from training.data.source import Source
from training.data.synthetic import Synthetic
from training.data.table import Table

SYNTHETIC: dict[str, Literal["train", "test"]] = {
    "synthetic:train": "train",
    "synthetic:test": "test",
}


def split_spec(spec: str) -> tuple[str, str]:
    """Return the name and the location in `NAME=PATH` or `PATH`."""
    name, _, location = spec.partition("=")
    # A path can hold the sign too, as in `lang=en/train.csv`.
    if name and location and "/" not in name and not Path(spec).exists():
        return name, location
    return SYNTHETIC.get(spec) or Path(spec).stem, spec


def absolute_spec(spec: str) -> str:
    """The same source, spelt so that it is found from any folder."""
    name, location = split_spec(spec)
    if location in SYNTHETIC:
        return spec
    path = Path(location).expanduser().absolute()
    return str(path) if name == path.stem else f"{name}={path}"


def open_source(spec: str, audio_root: str | None) -> Source:
    _, location = split_spec(spec)
    if location in SYNTHETIC:
        return Synthetic(SYNTHETIC[location])
    return Table(Path(location).expanduser(), Path(audio_root).expanduser() if audio_root else None)


def open_named_sources(specs: Sequence[str], audio_root: str | None) -> dict[str, Source]:
    sources = {}
    for spec in specs:
        name, _ = split_spec(spec)
        if name in sources:
            raise InputError(f"two validation sets are named {name!r}: give each as NAME=PATH")
        sources[name] = open_source(spec, audio_root)
    return sources
