"""Where a clip's audio is kept."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Self

from open_clap.errors import AudioError

AudioFile = str | PathLike | bytes
"""A file's path or its content."""

BLOCK_BYTES = 1 << 24
AUDIO_SUFFIXES = {
    *(".aac", ".aif", ".aifc", ".aiff", ".amr", ".ape", ".au", ".caf", ".flac", ".m4a", ".mka"),
    *(".mp2", ".mp3", ".mp4", ".oga", ".ogg", ".opus", ".w64", ".wav", ".webm", ".wma", ".wv"),
    *(".3gp", ".ac3", ".avi", ".bwf", ".m4b", ".m4v", ".mkv", ".mov", ".rf64", ".sph", ".wave"),
}


@dataclass(frozen=True, kw_only=True)
class Excerpt:
    """An audio file, which may lie within an archive, or a stretch or a channel of one."""

    file: AudioFile
    name: str
    """For messages."""
    place: tuple[int, int] | None = None
    """The offset and size, in bytes, of the audio file within `file`."""
    start: float = 0.0
    end: float | None = None
    """In seconds, like `start`."""
    channel: int | None = None
    """The only one that is heard, from 0. By default they are averaged."""

    @classmethod
    def of(cls, file: AudioFile | Self) -> Self:
        if not isinstance(file, str | PathLike | bytes):
            return file
        name = f"{len(file)} bytes of audio" if isinstance(file, bytes) else str(file)
        return cls(file=file, name=name)

    @property
    def is_whole(self) -> bool:
        return not self.start and self.end is None and self.channel is None

    @property
    def part(self) -> tuple[float | None, ...]:
        """What tells it from other excerpts of the same audio file."""
        return (self.start, self.end, *([] if self.channel is None else [self.channel]))

    def on_channel(self, channel: int | None) -> Self:
        if channel is None:
            return self
        return replace(self, name=f"{self.name} (channel {channel})", channel=channel)

    def cut(self, start: float, end: float | None) -> Self:
        """Take a stretch of a whole file, in seconds."""
        if not start and end is None:
            return self
        name = f"{self.name} from {start:g} s" + ("" if end is None else f" to {end:g} s")
        return replace(self, name=name, start=start, end=end)

    def content(self) -> bytes:
        """The bytes of the whole audio file."""
        if isinstance(self.file, bytes):
            return self.file
        offset, size = self.place or (0, -1)
        try:
            with Path(self.file).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise AudioError(f"{self.name}: {error.strerror}") from error

    def size(self) -> int:
        """The length of `content`."""
        if isinstance(self.file, bytes):
            return len(self.file)
        try:
            return self.place[1] if self.place else Path(self.file).stat().st_size
        except OSError as error:
            raise AudioError(f"{self.name}: {error.strerror}") from error

    def some_bytes(self, start: int, count: int) -> bytes:
        """Read a part of `content`. A negative `start` counts from its end."""
        wanted = range(self.size())[start:][:count]
        if isinstance(self.file, bytes):
            return self.file[wanted.start : wanted.stop]
        offset = self.place[0] if self.place else 0
        return replace(self, place=(offset + wanted.start, len(wanted))).content()

    def blocks(self) -> Iterator[bytes]:
        """Yield what `content` returns, without holding all of it."""
        return (self.some_bytes(at, BLOCK_BYTES) for at in range(0, self.size(), BLOCK_BYTES))
