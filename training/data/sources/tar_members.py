"""Go through a tar file, and notice when it ends too soon."""

import tarfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from open_clap.audio.excerpt import AUDIO_SUFFIXES
from open_clap.folders import is_hidden
from training.data.source import split_suffix
from training.data.sources.locations import CLIP_SUFFIXES, id_in
from training.data.sources.sidecars import (
    CAPTION_KEYS,
    CLASS_SUFFIX,
    LABEL_KEYS,
    MAX_SIDECAR_BYTES,
    key_and_suffix,
)

# WebDataset's other spellings, and what each is read as.
OTHER_SIDECARS = {
    **dict.fromkeys((".cls", ".class", ".label"), CLASS_SUFFIX),
    **dict.fromkeys((".text", ".caption", ".transcript"), ".txt"),
}


class Member(NamedTuple):
    name: str
    key: str
    suffix: str
    offset: int
    size: int
    content: bytes | None

    @property
    def id(self) -> str:
        return id_in(self.key + self.suffix)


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

    A key is a name up to its suffix, so that ids may hold dots. But where neighbours are one
    sample by WebDataset's rule, as `0.audio.wav` and `0.caption.txt` are, they share its key.

    Raises:
        tarfile.ReadError: at the place where the archive is cut off or damaged.
    """
    run: list[Member] = []
    try:
        for member in _stored(file, streamed):
            if run and _key_and_field(member)[0] != _key_and_field(run[0])[0]:
                yield from _as_one_sample(run)
                run = []
            # A second clip begins another sample, with those of the sidecars that are its own.
            elif _is_clip(member) and any(map(_is_clip, run)):
                clips = {one.key for one in run if _is_clip(one)}
                own = [one for one in run if one.key == member.key and one.key not in clips]
                yield from (one for one in run if one not in own)
                run = own
            run.append(member)
    except Exception:
        yield from _as_one_sample(run)
        raise
    yield from _as_one_sample(run)


def _stored(file: IO[bytes], streamed: bool) -> Iterator[Member]:
    mode: Any = "r|*" if streamed else "r:"
    with tarfile.open(fileobj=file, mode=mode, tarinfo=_StrictHeader) as archive:
        while (header := archive.next()) is not None:
            key, suffix = key_and_suffix(header.name)
            suffix = suffix or OTHER_SIDECARS.get(split_suffix(header.name)[1], "")
            if not header.isreg() or not suffix or is_hidden(header.name.rpartition("/")[2]):
                continue
            content, is_sidecar = None, suffix not in CLIP_SUFFIXES
            if streamed or is_sidecar:
                limit = MAX_SIDECAR_BYTES + 1 if is_sidecar else header.size
                data = archive.extractfile(header)
                assert data
                content = data.read(min(limit, header.size))
            yield Member(header.name, key, suffix, header.offset_data, header.size, content)


def _is_clip(member: Member) -> bool:
    return member.suffix in AUDIO_SUFFIXES


def _key_and_field(member: Member) -> tuple[str, str]:
    """Split `0.caption` into WebDataset's key and the field's name. In `take.2`, 2 is no name."""
    if "." in member.key:
        from webdataset.tariterators import base_plus_ext

        key, field = base_plus_ext(member.key)
        if field and field.isidentifier():
            return key, field.lower()
    return member.key, ""


def _as_one_sample(run: list[Member]) -> list[Member]:
    """Give the members around one clip the same key, and keep the best one of each kind."""
    clips = [*filter(_is_clip, run)] or [one for one in run if one.suffix in CLIP_SUFFIXES]
    if len(clips) != 1 or all(one.key == clips[0].key for one in run):
        return run
    key, by_suffix = _key_and_field(clips[0])[0], {clips[0].suffix: clips[0]}
    ranks: dict[str, int] = {}
    for member in (one for one in run if one.suffix not in CLIP_SUFFIXES):
        field = _key_and_field(member)[1].rstrip("_0123456789")
        suffix = CLASS_SUFFIX if field in LABEL_KEYS and member.suffix == ".txt" else member.suffix
        rank = 2 if member.key == clips[0].key else int(field in ("", *CAPTION_KEYS, *LABEL_KEYS))
        if rank > ranks.get(suffix, -1):
            by_suffix[suffix], ranks[suffix] = member._replace(suffix=suffix), rank
        elif rank == ranks[suffix] == 1 and suffix != ".json":
            both = b"\n".join([by_suffix[suffix].content or b"", member.content or b""])
            by_suffix[suffix] = by_suffix[suffix]._replace(content=both)
    return [member._replace(key=key) for member in by_suffix.values()]
