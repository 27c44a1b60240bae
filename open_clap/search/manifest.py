"""What a library's folder holds, and a quick way to tell that it is up to date.

An update writes a new edition of the clips and the vectors, and then replaces `library.json`,
which names it. So a reader sees all of an update or none. Nothing here imports torch, which takes
longer than looking at 100,000 files.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from open_clap.audio.excerpt import Excerpt
from open_clap.errors import AudioError, InputError
from open_clap.io.atomic import write_text
from open_clap.io.cache import Stamp, stamp
from open_clap.io.folders import is_hidden
from open_clap.io.formats import parse_json, require_known_format, strict_json

FORMAT, FORMAT_VERSION = "open_clap library", 1
MANIFEST, MARKS, COPIED, WATCHED = "library.json", "marks.csv", "copied-audio", ".watched.json"
OF_AN_EDITION = r"(?:clips|vectors)-([0-9a-f]{16})\.(?:arrow|npy\.f16)"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    edition: str
    source: str
    model: str
    """As `load` takes it."""
    truncate_dim: int | None
    audio_weights: str
    """Their hash. With `front_end`, it says which models fit the vectors."""
    front_end: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not is_library(folder):
            raise InputError(f"{folder} is no library: `open-clap index` makes one")
        try:
            about = parse_json((folder / MANIFEST).read_bytes())
            require_known_format(about.pop("format_version"), FORMAT_VERSION, folder)
            del about["format"]
            return cls(**about)
        except InputError:
            raise
        except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            raise InputError(
                f"{folder / MANIFEST} is damaged: delete it, and run `open-clap index` again"
            ) from error

    def files(self, folder: Path) -> tuple[Path, Path]:
        """Return the places of the clips and of the vectors."""
        # A library may lie within its source, where a name that ends in .npy would be a clip's.
        return folder / f"clips-{self.edition}.arrow", folder / f"vectors-{self.edition}.npy.f16"

    def publish(self, folder: Path) -> None:
        """Make this edition the library, and delete the others. Those in use stay readable."""
        about = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}
        write_text(folder / MANIFEST, strict_json(about, indent=2) + "\n")
        for path in folder.iterdir():
            found = re.fullmatch(rf"\.?{OF_AN_EDITION}(\.partial)?", path.name)
            if found and found[1] != self.edition:
                path.unlink(missing_ok=True)


def is_library(folder: Path) -> bool:
    with suppress(OSError):
        return f'"{FORMAT}"'.encode() in (folder / MANIFEST).read_bytes()
    return False


def claim_library(folder: Path) -> None:
    """Refuse a folder that holds anything but a library which this version can update."""
    if is_library(folder):
        Manifest.read(folder)
    elif folder.exists():
        own = f"{OF_AN_EDITION}|{MARKS}|{COPIED}"
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else [""]
        if not all(is_hidden(name) or re.fullmatch(own, name) for name in names):
            raise InputError(f"{folder} exists and is no library: choose another --output")


# ---- Tell that nothing has changed, without opening the source or the model.


def note_inputs(
    folder: Path,
    command: str,
    stamps: Mapping[str, Stamp | None],
    unusable: Iterable[Excerpt],
    result: Mapping[str, Any],
) -> None:
    """Record the `result` that `command` has for as long as these files and folders stay."""
    own = [folder / MANIFEST, *Manifest.read(folder).files(folder)]
    stamps = {**stamps, **{str(path): stamp(path) for path in own}}
    note = {"command": command, "paths": [*stamps], "stamps": _hash(stamps.values())}
    note |= {"unusable": [*map(asdict, unusable)], "result": result}
    write_text(folder / WATCHED, json.dumps(note))


def noted_result(folder: Path, command: str) -> dict[str, Any] | None:
    """Return what `note_inputs` recorded, if it still holds."""
    with suppress(KeyError, OSError, TypeError, ValueError):
        note = json.loads((folder / WATCHED).read_bytes())
        if note["command"] == command and note["stamps"] == _hash(map(stamp, note["paths"])):
            # A read may have failed for a passing reason.
            is_mended = any(_decodes(Excerpt(**one)) for one in note["unusable"])
            return None if is_mended else note["result"]
    return None


def _hash(stamps: Iterable[Stamp | None]) -> int:
    # Python's hash of whole numbers is the same in every process.
    return hash(tuple(hash(one or ()) for one in stamps))


def _decodes(audio: Excerpt) -> bool:
    from open_clap.audio.decode import stream_channels

    with suppress(AudioError):
        return sum(len(chunk) for _, chunk in stream_channels(audio)) > 0
    return False
