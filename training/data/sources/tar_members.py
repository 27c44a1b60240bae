"""Go through a tar file, and notice when it ends too soon."""

import tarfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from open_clap.folders import is_hidden
from training.data.sources.sidecars import MAX_SIDECAR_BYTES, SIDECAR_SUFFIXES, key_and_suffix


class Member(NamedTuple):
    name: str
    key: str
    suffix: str
    offset: int
    size: int
    content: bytes | None


class _StrictHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        """Raise for a cut or damaged header, which tarfile takes for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from error


def members(file: IO[bytes], streamed: bool) -> Iterator[Member]:
    """Yield the clips and sidecars. Unless the file is streamed, clips come without content.

    Raises:
        tarfile.ReadError: at the place where the archive is cut off or damaged.
    """
    mode: Any = "r|*" if streamed else "r:"
    with tarfile.open(fileobj=file, mode=mode, tarinfo=_StrictHeader) as archive:
        while (header := archive.next()) is not None:
            key, suffix = key_and_suffix(header.name)
            if not header.isreg() or not suffix or is_hidden(header.name.rpartition("/")[2]):
                continue
            content = None
            if streamed or suffix in SIDECAR_SUFFIXES:
                limit = MAX_SIDECAR_BYTES + 1 if suffix in SIDECAR_SUFFIXES else header.size
                data = archive.extractfile(header)
                assert data
                content = data.read(min(limit, header.size))
            yield Member(header.name, key, suffix, header.offset_data, header.size, content)
