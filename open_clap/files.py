"""Find audio files and go through them, so that one bad file does not end a long job."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from open_clap.audio.arrays import open_audio
from open_clap.audio.excerpt import AUDIO_SUFFIXES, Excerpt
from open_clap.audio.fit import Clip, covering_clips
from open_clap.audio.recording import Recording, read_ahead
from open_clap.errors import AudioError, InputError
from open_clap.inference import batched, inferring
from open_clap.io.folders import walk
from open_clap.messages import bar
from open_clap.model import CLAP
from open_clap.outputs import WHOLE, TowerOutputs, Wanted, recordings_at_once

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def find_audio(places: Sequence[str]) -> list[str]:
    """The files as given, with each folder replaced by the audio files under it."""
    paths = []
    for place in places:
        if not Path(place).exists():
            raise InputError(f"{place}: no such file or folder")
        found = audio_under(place) if Path(place).is_dir() else [place]
        if not found:
            raise InputError(f"{place} has no audio files")
        paths += found
    return paths


def has_audio_suffix(name: str) -> bool:
    return Path(name).suffix.lower() in AUDIO_SUFFIXES


def each_usable(
    paths: Sequence[str], reads: Iterable[Callable[[], Result]], skipped: list[str]
) -> Iterator[tuple[str, Result]]:
    """Yield each path with what its read returns; name bad ones, and add them to `skipped`."""
    for path, read in zip(bar(paths, "file"), reads, strict=True):
        try:
            yield path, read()
        except AudioError as error:
            log.warning("skipped %s", error)
            skipped.append(path)


def open_files(
    model: CLAP, paths: Sequence[str], skipped: list[str]
) -> Iterator[tuple[str, Recording]]:
    reads = read_ahead(
        lambda one: open_audio(one, None, model.config.front_end), paths, model.device
    )
    return each_usable(paths, reads, skipped)


def embed_files(
    model: CLAP,
    paths: Sequence[str],
    batch_size: int | None,
    skipped: list[str],
    outputs: TowerOutputs | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Yield each usable file with its embedding (dim,) on the CPU, by way of the store."""
    framing = model.config.front_end

    def cut(number: int) -> Iterator[Clip]:
        return covering_clips(open_audio(paths[number], None, framing), framing)

    def skip(number: int, error: AudioError) -> None:
        log.warning("skipped %s", error)
        skipped.append(paths[number])

    with inferring(model, gradients=False), outputs or TowerOutputs() as stored:
        for some in batched(bar(range(len(paths)), "file"), recordings_at_once(model)):
            wanted = {number: Wanted(Excerpt.of(paths[number]), (WHOLE, False)) for number in some}
            found = stored.embed_recordings(model, wanted, cut, skip, batch_size)
            yield from ((paths[number], row) for number, row in found.items())


def require_some_usable(paths: Sequence[str], skipped: Sequence[str]) -> None:
    if len(skipped) == len(paths):
        raise InputError(f"no file could be decoded, such as {skipped[0]}")


def audio_under(root: str) -> list[str]:
    paths = (Path(folder, name) for folder, names in walk(root, log.warning) for name in names)
    return sorted(str(path) for path in paths if has_audio_suffix(path.name))
