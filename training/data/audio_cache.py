"""Keep decoded clips on a local disk, so that later epochs skip the decoder.

The cache has a folder for each set of training data, and in it a file for each clip. All the
ranks and workers of a node share it, and so do the user's other runs. Nothing in it is trusted:
an entry that is damaged, or older than its audio, is decoded again.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple
from uuid import uuid4

import numpy as np

from open_clap.audio.decode import (
    mix_down,
    require_in_range,
    resample,
    stream_channels,
    warn_if_unheard,
)
from open_clap.audio.excerpt import Excerpt
from open_clap.audio.flac import FULL_SCALE, from_16_bits, read_short_flac
from open_clap.audio.frames import CROPS_WORTH_SEEKING, Crop, read_header, wanted_samples
from open_clap.audio.recording import HELD_SECONDS, Recording
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError, InputError
from open_clap.io.cache import Stamp, counted_bytes, name_of, stamp
from open_clap.io.folders import local_scratch
from training.settings.data import DataConfig

log = logging.getLogger(__name__)

# ---- Decode a clip once, into a form that gives every later crop the samples that its file would.


class Decoded(NamedTuple):
    samples: np.ndarray
    """(samples,), mono: int16 where that loses nothing, else float32."""
    rate: int
    seconds: float | None = None
    """What the header says of a recording so long that it is cropped before it is resampled.
    The others are at the model's rate already."""

    def recording(self, excerpt: Excerpt, config: FrontEndConfig, place: float) -> Recording | None:
        """What `Recording.open` gives for a crop at `place`; None if that lies past the end."""
        if not self.seconds:
            return Recording.in_memory(self.samples)
        crop, first = Crop(config.clip_seconds, place), round(excerpt.start * self.rate)
        wanted = wanted_samples(excerpt, self.rate, self.seconds, crop)
        samples = self.samples[wanted.start - first : wanted.stop - first]
        if len(samples) < len(wanted):
            return None
        if self.rate != config.sample_rate:
            floats = from_16_bits(samples) if samples.dtype == np.int16 else samples
            samples = resample(floats, self.rate, config.sample_rate)
        return Recording.in_memory(samples)


def longest_uncropped(config: FrontEndConfig) -> float:
    """The seconds up to which the decoder reads all of a recording, whatever the crop."""
    fusion = config.data_truncating == "fusion"
    return np.inf if fusion else CROPS_WORTH_SEEKING * config.clip_seconds


def decode_short_flac(excerpt: Excerpt, config: FrontEndConfig) -> Decoded | None:
    """Decode what most shards hold. Mono at the model's rate, it never leaves 16 bits."""
    if not (short := read_short_flac(excerpt, longest_uncropped(config))):
        return None
    rate, samples = short
    if (rate, samples.shape[1]) == (config.sample_rate, 1):
        return Decoded(warn_if_unheard(samples[:, 0], rate, config.fmax, excerpt.name), rate)
    mono = warn_if_unheard(
        mix_down(from_16_bits(samples), excerpt.name), rate, config.fmax, excerpt.name
    )
    waveform = resample(mono, rate, config.sample_rate)
    return Decoded(waveform, config.sample_rate) if len(waveform) else None


def decode_whole(excerpt: Excerpt, config: FrontEndConfig) -> Decoded | None:
    """Decode any clip of up to a minute. None leaves it to be read a crop at a time.

    That is also the answer for a file with a fault, which some crops may not meet.
    """
    with suppress(AudioError):
        header = read_header(excerpt)
        if (seconds := header.seconds or 0) > HELD_SECONDS:
            return None
        if seconds > longest_uncropped(config):
            return _at_own_rate(excerpt, seconds, config.fmax) if header.seeks_exactly else None
        recording = Recording.open(excerpt, config.sample_rate, fmax=config.fmax)
        if recording.length <= HELD_SECONDS * config.sample_rate:
            waveform = np.concatenate([chunk.numpy() for chunk in recording.chunks()])
            return Decoded(_narrowed(waveform), config.sample_rate)
    return None


def _at_own_rate(excerpt: Excerpt, seconds: float, fmax: float) -> Decoded | None:
    rates, chunks = set(), []
    for rate, chunk in stream_channels(excerpt):
        rates.add(rate)
        chunks.append(warn_if_unheard(mix_down(chunk, excerpt.name), rate, fmax, excerpt.name))
        # A header can say too little.
        if sum(map(len, chunks)) > 2 * HELD_SECONDS * rate:
            return None
    if len(rates) != 1:
        return None
    require_in_range(waveform := np.concatenate(chunks), excerpt.name)
    return Decoded(_narrowed(waveform), rates.pop(), seconds)


def _narrowed(waveform: np.ndarray) -> np.ndarray:
    """Convert samples to 16 bits if those hold them exactly."""
    integers = (waveform.clip(-1, 1 - 1 / FULL_SCALE) * FULL_SCALE).astype(np.int16)
    return integers if np.array_equal(from_16_bits(integers), waveform) else waveform


# ---- Keep decoded clips on a local disk, so that later epochs skip the decoder.

FOLDER_VARIABLE = "OPEN_CLAP_AUDIO_CACHE"
HINT = "--audio-cache names a folder"
# Raise it when the entries' layout changes, or what a file decodes to.
VERSION = 1
# The checksum, the audio file's stamp, the rate, the seconds, the samples and the bytes of each.
HEADER = struct.Struct("<Q4qqdqq")
BLOCK_BYTES = 4096
# For this long, a small run does not evict what a run with a higher limit has kept.
SPARED_SECONDS = 7 * 24 * 3600
IN_USE = "in-use.lock"
"""Locked by the runs that use a data set. It holds the latest one's limit."""


class AudioEntry(NamedTuple):
    path: Path
    stamp: Stamp
    """Of the audio file, taken before it is decoded."""


@dataclass
class AudioCache:
    """One data set's folder. Each process that uses it has a copy of this."""

    folder: Path
    limit: int
    """In bytes, for all the data sets together."""
    is_full: bool = False
    """Once it is, it keeps what it has: in a shuffled epoch, no clip is likelier than another."""

    def entry(self, excerpt: Excerpt, form: object) -> AudioEntry | None:
        """Where a clip belongs, or None if its file cannot be told from a changed one.

        Args:
            form: the settings that its decoded samples depend on.
        """
        file, found = excerpt.file, Stamp(0, 0, 0, 0)
        if isinstance(file, bytes):
            file = hashlib.sha256(file).digest()
        elif (now := stamp(file)) and now.is_settled:
            found = now
        else:
            return None
        name = name_of(file, excerpt.place, excerpt.part, form)
        return AudioEntry(self.folder / f"{name[:2]}/{name[2:]}", found)

    def read(self, entry: AudioEntry) -> Decoded | None:
        try:
            with entry.path.open("rb", buffering=0) as file:
                words = np.empty(os.fstat(file.fileno()).st_size // 8, np.uint64)
                file.readinto(words.data)
            checksum, *stamped, rate, seconds, count, width = HEADER.unpack_from(words.data)
        except (OSError, struct.error):
            return None
        if tuple(stamped) != entry.stamp or checksum != _checksum(words, entry):
            return None
        samples = np.frombuffer(words, np.int16 if width == 2 else np.float32, count, HEADER.size)
        return Decoded(samples, rate, seconds or None)

    def write(self, entry: AudioEntry, decoded: Decoded) -> None:
        """Store a clip if there is room. It appears whole or not at all."""
        samples, rate, seconds = decoded
        words = np.empty(-(-(HEADER.size + samples.nbytes) // 8), np.uint64)
        words[-1] = 0
        fields = *entry.stamp, rate, seconds or 0, len(samples), samples.itemsize
        HEADER.pack_into(words.data, 0, 0, *fields)
        np.frombuffer(words, samples.dtype, len(samples), HEADER.size)[:] = samples
        words[0] = _checksum(words, entry)
        partial = self.folder / f"{uuid4().hex}.partial"
        try:
            if self._reserve(_in_blocks(words.nbytes), entry.path):
                entry.path.parent.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(words.data)
                partial.replace(entry.path)
                return
        except OSError:
            with suppress(OSError):
                partial.unlink()
        self.is_full = True

    def _reserve(self, size: int, replaced: Path) -> bool:
        """Count `size` more bytes as used, if need be at the cost of data that no run is using."""
        root = self.folder.parent
        with counted_bytes(root) as usage:
            with suppress(FileNotFoundError):
                freed = _in_blocks(replaced.stat().st_size)
                replaced.unlink()
                usage.bytes -= freed
            # It takes at most half of the space, since checkpoints may go to the same disk.
            while usage.bytes + size > min(self.limit, shutil.disk_usage(root).free - size):
                if (evicted := _evict_oldest(root, self.limit)) is None:
                    return False
                usage.bytes -= evicted
            usage.bytes += size
            return True


@contextmanager
def open_audio_cache(config: DataConfig, data_key: object) -> Iterator[AudioCache | None]:
    """Yield the cache for the data that `data_key` names, which no other run evicts meanwhile."""
    if not config.audio_cache_gb:
        yield None
        return
    if not (root := audio_cache_root(config.audio_cache)):
        log.warning(
            "found no local disk for decoded audio, so each epoch decodes it again: %s", HINT
        )
        yield None
        return
    limit = min(int(config.audio_cache_gb * 1e9), 2**63)
    folder = root / name_of(VERSION, version("av"), version("soxr"), data_key)
    cache = None
    with ExitStack() as stack:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not config.audio_cache and root.stat().st_uid != os.getuid():
                raise PermissionError("it belongs to another user")
            used = _claim(folder, limit, stack)
        except OSError as error:
            problem = f"cannot keep decoded audio in {root} ({error.strerror or error})"
            if config.audio_cache:
                raise InputError(f"{problem}: choose another --audio-cache") from error
            log.warning("%s, so each epoch decodes it again: %s", problem, HINT)
        else:
            cache = AudioCache(folder, limit)
            share = f"{used / 1e9:.1f} of at most {config.audio_cache_gb:g} GB"
            log.info("Decoded audio is kept in %s, which holds %s", root, share)
        yield cache


def audio_cache_root(given: str | None) -> Path | None:
    if named := given or os.environ.get(FOLDER_VARIABLE):
        return Path(named).expanduser().absolute()
    scratch = local_scratch()
    return scratch and scratch / f"open_clap-audio-{os.getuid()}"


def audio_cache_size(root: Path) -> int:
    return sum(map(_bytes_in, _data_sets(root)))


def prune_audio_cache(root: Path) -> None:
    """Delete all the data sets that no run is using."""
    with counted_bytes(root) as usage:
        while _evict_oldest(root, 2**64) is not None:
            pass
        usage.bytes = audio_cache_size(root)


def _claim(folder: Path, limit: int, stack: ExitStack) -> int:
    """Mark a data set's folder as in use until `stack` closes. Return the whole cache's bytes."""
    with counted_bytes(folder.parent) as usage:
        folder.mkdir(exist_ok=True)
        # NFS gives a shared lock only on a file that is open for reading.
        lock = stack.enter_context((folder / IN_USE).open("a+"))
        (folder / IN_USE).write_bytes(limit.to_bytes(8))
        # The first rank to come counts anew, since a kill or a cleaner may have left it wrong.
        if _lock_alone(lock):
            for partial in folder.glob("*.partial"):
                partial.unlink()
            usage.bytes = audio_cache_size(folder.parent)
        fcntl.flock(lock, fcntl.LOCK_SH)
        return usage.bytes


def _data_sets(root: Path) -> list[Path]:
    """The folders that are ours, least recently used first. The user's own may lie beside them."""
    locks = root.glob(f"{'[0-9a-f]' * 32}/{IN_USE}")
    used = [(found.modified, lock.parent) for lock in locks if (found := stamp(lock))]
    return [folder for _, folder in sorted(used)]


def _evict_oldest(root: Path, limit: int) -> int | None:
    """Delete a data set that no run is using, and return its bytes; None if there is none."""
    for folder in _data_sets(root):
        is_recent = time.time() - (folder / IN_USE).stat().st_mtime < SPARED_SECONDS
        if is_recent and int.from_bytes((folder / IN_USE).read_bytes()) > limit:
            continue
        with (folder / IN_USE).open("a+") as lock:
            if _lock_alone(lock):
                size = _bytes_in(folder)
                # The lock goes last, so that what a kill leaves is still known to be ours.
                for part in folder.glob("??"):
                    shutil.rmtree(part)
                shutil.rmtree(folder)
                return size
    return None


def _lock_alone(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _bytes_in(folder: Path) -> int:
    """Count a data set's entries, which a job may be evicting meanwhile."""
    parts = islice(os.walk(folder), 1, None)
    stamps = (stamp(f"{part}/{name}") for part, _, names in parts for name in names)
    return sum(_in_blocks(found.size) for found in stamps if found)


def _in_blocks(size: int) -> int:
    return size + -size % BLOCK_BYTES


def _checksum(words: np.ndarray, entry: AudioEntry) -> int:
    """Sum an entry's words, together with its name.

    This catches what a crash leaves, and another clip's entry, at the speed of reading memory.
    """
    return (int(words[1:].sum()) + len(words) + int(entry.path.name, 16)) % 2**64
