"""Read tables and shards that are compressed, up to a size that no real one expands to."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from open_clap.errors import InputError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
MAX_EXPANSION, BYTES_ALWAYS_ALLOWED = 200, 1 << 28


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow as pa

    return pa.input_stream(file, compression="zstd")


# By the first bytes, since a browser or a command may have undone what the name says.
OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstd,
}


class DamageError(InputError):
    """A compressed file fails its checksum, or cannot be decoded."""


class CutOffError(DamageError):
    """A compressed file ends too soon. What it gave before that is sound."""


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return _opener(file.read(10)) is not None


def open_decompressed(path: Path) -> io.BufferedReader:
    """Open any file. Damage to a compressed one raises an `InputError` where it is met."""
    return decompressed(path.open("rb"), path, path.stat().st_size)


def decompressed(file: io.BufferedReader, name: Path | str, size: int) -> io.BufferedReader:
    opener = _opener(file.peek(10))
    return io.BufferedReader(_Expanding(opener(file), file, name, size)) if opener else file


def require_plausible(path: Path | str, expanded_bytes: int, size: int) -> None:
    if expanded_bytes > BYTES_ALWAYS_ALLOWED + MAX_EXPANSION * size:
        raise InputError(
            f"{path} expands to over {MAX_EXPANSION} times its size: unpack it if that is right"
        )


def _opener(head: bytes) -> Callable[[Any], Any] | None:
    return next((opener for magic, opener in OPENERS.items() if re.match(magic, head)), None)


class _Expanding(io.RawIOBase):
    def __init__(self, stream: IO[bytes], file: IO[bytes], path: Path | str, size: int) -> None:
        self._stream, self._file, self._path, self._size, self._given = stream, file, path, size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            block = self._stream.read1(len(buffer))  # type: ignore[attr-defined]
        except EOFError as error:
            raise CutOffError(f"{self._path} is cut off") from error
        except (OSError, lzma.LZMAError, zlib.error) as error:
            raise DamageError(f"{self._path} is damaged: {error}") from error
        self._given += len(block)
        require_plausible(self._path, self._given, self._size)
        buffer[: len(block)] = block
        return len(block)

    def close(self) -> None:
        self._stream.close()
        self._file.close()
        super().close()
