"""Get a model's outputs for clips and captions, and run a tower only on those that are new to it.

A tower's pooled output is stored under a hash of its very input: the samples after decoding,
cropping and effects, or the tokens. So it is found again wherever the file lies, by any command,
and by any model with that tower. A second table says which inputs an unchanged file gives, which
saves decoding it.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.excerpt import Excerpt
from open_clap.audio.fit import Clip, stack_clips
from open_clap.audio.recording import read_ahead
from open_clap.audio.stored import stack_log_mels
from open_clap.errors import AudioError
from open_clap.inference import CLIPS_ON_CPU, CLIPS_ON_GPU, TEXTS, batched
from open_clap.io.atomic import writing_to
from open_clap.io.cache import Cache, cache_folder, name_of, stamp
from open_clap.io.fingerprint import fingerprint_of
from open_clap.io.store import KEY_BYTES, EmptyStore, Store, key_of
from open_clap.model import CLAP, Side

# Of a recording, this many clips are cut and hashed ahead, in the thread that decodes it.
CLIPS_AHEAD = 6
WHOLE = "the clips that cover it"


class Wanted(NamedTuple):
    """A recording whose outputs are asked for."""

    audio: Excerpt | None
    """None if only its samples can say what it is."""
    how: object
    """All that decides, beside the front end, which clips are cut from it."""


class ReadClips(NamedTuple):
    """A batch of clips that have been read."""

    owners: Sequence[int]
    """Which of the wanted recordings each is from."""
    keys: Sequence[bytes]
    """Each one's `clip_key`."""
    pool: Callable[[list[int]], Tensor]
    """Runs the audio tower on some of the rows."""


class Pooled(NamedTuple):
    """The audio tower's outputs for one recording."""

    rows: Tensor
    """(clips, the tower's dim)."""
    key: bytes
    """Its clips' keys, joined. Recordings that sound the same have the same."""


def clip_key(clip: Clip) -> bytes:
    audio, length, views = clip.in_floats()
    parts = (one.contiguous().numpy() for one in (audio, views) if one is not None and one.numel())
    return key_of(np.array([length]), *parts)


def recordings_at_once(model: CLAP) -> int:
    """Say how many to ask for in one call. A GPU waits for the decoder at the start of each."""
    return 64 if model.device.type == "cpu" else 1024


def project_distinct(project: Callable[[Tensor], Tensor], rows: Tensor, device: Any) -> Tensor:
    """Apply a layer to rows on the CPU. Equal rows are projected once, so that they tie exactly."""
    if not len(rows):
        return rows
    distinct, places = rows.unique(dim=0, return_inverse=True)
    return project(distinct.to(device)).float().cpu()[places]


def mean_projections(
    project: Callable[[Tensor], Tensor], recordings: Collection[Pooled], device: Any
) -> Tensor:
    """Apply a layer to each clip's output, and average each recording's: (recordings, dim)."""
    if not recordings:
        return torch.zeros(0, 0)
    rows = project_distinct(project, torch.cat([one.rows for one in recordings]), device)
    return torch.stack([some.mean(0) for some in rows.split([len(one.rows) for one in recordings])])


def read_clips(
    model: CLAP,
    numbers: Sequence[int],
    cut: Callable[[int], Iterable[Clip]],
    skip: Callable[[int, AudioError], None],
    batch_size: int | None,
) -> Iterator[ReadClips]:
    """Read recordings of any length in this process, and hold only a few clips at a time.

    Args:
        cut: opens a recording, and gives the clips that cover it. If it fails, `skip` is told.
    """

    def opened(number: int) -> Iterator[tuple[int, bytes, Clip]]:
        clips = ((number, clip_key(clip), clip) for clip in cut(number))
        return chain([*islice(clips, CLIPS_AHEAD)], clips)

    def usable() -> Iterator[tuple[int, bytes, Clip]]:
        for number, get in zip(numbers, read_ahead(opened, numbers, model.device), strict=True):
            try:
                clips = get()
            except AudioError as error:
                skip(number, error)
            else:
                yield from clips

    size = batch_size or (CLIPS_ON_CPU if model.device.type == "cpu" else CLIPS_ON_GPU)
    # Waveforms and log-mels cannot share a batch.
    for _, alike in groupby(usable(), key=lambda one: one[2].audio.ndim):
        for some in batched(alike, size):
            owners, keys, clips = zip(*some, strict=True)
            yield ReadClips(owners, keys, partial(_pool_clips, model, clips))


class TowerOutputs:
    """The outputs of one model's towers. The weights of the frozen ones must stay as they are.

    Use it within `inferring`, and as a context manager, whose end writes what is still pending.
    """

    def __init__(
        self, folder: str | Path | None = None, frozen: Collection[Side] = ("audio", "text")
    ) -> None:
        """Nothing is read yet.

        Args:
            folder: of the store; by default `~/.cache/open_clap/outputs`.
            frozen: the towers whose outputs are stored. Any other is run each time.
        """
        self._frozen = frozen
        self._cache = Cache(cache_folder("outputs", folder))
        if folder:
            with writing_to(self._cache.folder):
                pass
        self._stores: dict[str, Store] = {}
        self._fingerprints: dict[str, str] = {}
        self.num_cached = 0
        """How many recordings so far the audio tower did not have to run on."""

    def __enter__(self) -> Self:
        for store in self._stores.values():
            store.refresh()
        return self

    def __exit__(self, *_: object) -> None:
        for store in self._stores.values():
            store.flush()

    def pool_audio(
        self,
        model: CLAP,
        wanted: dict[int, Wanted],
        read: Callable[[list[int]], Iterable[ReadClips]],
    ) -> dict[int, Pooled]:
        """Return the audio tower's outputs for each recording that is usable.

        Args:
            read: reads the recordings whose clips are not known, and passes over unusable ones.
        """
        outputs, inputs = self.store_of(model, "audio"), self.inputs_of(model)
        # Before any is read, so that a change meanwhile is noticed next time.
        file_keys = {number: file_key(one) for number, one in wanted.items()}
        found: dict[int, Pooled] = {}
        for number, key in file_keys.items():
            if listed := key and inputs.get(key):
                places = range(0, len(listed), KEY_BYTES)
                if all(values := [outputs.get(listed[at : at + KEY_BYTES]) for at in places]):
                    found[number] = Pooled(_as_rows(values), listed)
        clips_of, computed = defaultdict(list), set[int]()
        for owners, keys, pool in read([number for number in wanted if number not in found]):
            values, new = _filled_in(outputs, keys, pool)
            computed.update(owners[row] for row in new)
            for owner, *clip in zip(owners, keys, values, strict=True):
                clips_of[owner].append(clip)
        for number, clips in clips_of.items():
            own_keys, own_values = zip(*clips, strict=True)
            found[number] = Pooled(_as_rows(own_values), b"".join(own_keys))
            if key := file_keys[number]:
                inputs.put(key, found[number].key)
        self.num_cached += len(found) - len(computed)
        return {number: found[number] for number in wanted if number in found}

    def pool_text(self, model: CLAP, texts: Sequence[str]) -> Tensor:
        """Return the text tower's pooled outputs (texts, its dim) for one batch."""
        ids, mask = model.tokenizer(texts)
        keys = [key_of(row[kept].numpy()) for row, kept in zip(ids, mask, strict=True)]

        def pool(rows: list[int]) -> Tensor:
            return model.pool_text(ids[rows].to(model.device), mask[rows].to(model.device))

        return _as_rows(_filled_in(self.store_of(model, "text"), keys, pool)[0])

    def embed_text(self, model: CLAP, texts: Sequence[str]) -> Tensor:
        """Return what `CLAP.embed_text` does, on the CPU, for texts that are distinct."""
        order = sorted(range(len(texts)), key=lambda at: len(texts[at]))
        pooled = torch.empty(len(texts), model.text_tower.dim)
        for some in batched(order, TEXTS):
            pooled[some] = self.pool_text(model, [texts[at] for at in some])
        return project_distinct(partial(model.embed_pooled, "text"), pooled, model.device)

    def embed_recordings(
        self,
        model: CLAP,
        wanted: dict[int, Wanted],
        cut: Callable[[int], Iterable[Clip]],
        skip: Callable[[int, AudioError], None],
        batch_size: int | None = None,
    ) -> dict[int, Tensor]:
        """Return what `CLAP.embed_audio` does, on the CPU: (dim,) for each usable recording.

        The last three arguments are those of `read_clips`.
        """
        read = partial(read_clips, model, cut=cut, skip=skip, batch_size=batch_size)
        pooled, project = self.pool_audio(model, wanted, read), partial(model.embed_pooled, "audio")
        means = mean_projections(project, pooled.values(), model.device)
        return dict(zip(pooled, F.normalize(means, dim=1), strict=True))

    def store_of(self, model: CLAP, side: Side | None, *more: object) -> Store:
        """Open the outputs of a tower, or else of the whole model, in the present precision."""
        if side and side not in self._frozen:
            return EmptyStore()
        module = getattr(model, f"{side}_tower") if side else model
        if (name := str(side)) not in self._fingerprints:
            framing = model.config.front_end if side != "text" else None
            self._fingerprints[name] = fingerprint_of(module, framing)
        return self._open(name_of(self._fingerprints[name], _arithmetic(model, module), *more))

    def inputs_of(self, model: CLAP) -> Store:
        """Open the table of what each `file_key` stands for."""
        if "audio" not in self._frozen:
            return EmptyStore()
        if "inputs" not in self._fingerprints:
            self._fingerprints["inputs"] = fingerprint_of(model.config.front_end)
        return self._open(self._fingerprints["inputs"])

    def _open(self, name: str) -> Store:
        if name not in self._stores:
            self._stores[name] = Store(self._cache, name)
        return self._stores[name]


def file_key(wanted: Wanted) -> bytes | None:
    """Name a recording by its file's stamp, if that can be relied on."""
    audio, how = wanted
    if audio is None or isinstance(audio.file, bytes):
        return None
    if not ((found := stamp(audio.file)) and found.is_settled):
        return None
    where = os.path.abspath(audio.file), audio.place, audio.part  # noqa: PTH100
    return key_of(ascii([where, found, how]).encode())


def _filled_in(
    store: Store, keys: Sequence[bytes], pool: Callable[[list[int]], Tensor]
) -> tuple[list[Any], list[int]]:
    """Return each key's value, and the rows that had to be computed. Only finite ones are kept."""
    values = [*map(store.get, keys)]
    if new := [row for row, value in enumerate(values) if value is None]:
        for row, output in zip(new, pool(new).cpu().numpy().astype("<f4"), strict=True):
            values[row] = value = output.tobytes()
            if np.isfinite(output).all():
                store.put(keys[row], value)
    return values, new


def _as_rows(values: Sequence[Any]) -> Tensor:
    joined = np.frombuffer(b"".join(values), "<f4").astype(np.float32)
    return torch.from_numpy(joined.reshape(len(values), -1))


def _pool_clips(model: CLAP, clips: Sequence[Clip], rows: list[int]) -> Tensor:
    some = [clips[row] for row in rows]
    is_log_mel = some[0].audio.ndim > 1
    audio, lengths, views = (*stack_log_mels(some), None) if is_log_mel else stack_clips(some)
    views = None if views is None else views.to(model.device)
    return model.pool_clips(audio.to(model.device), lengths.to(model.device), views)


def _arithmetic(model: CLAP, module: Any) -> list[object]:
    """List what changes a result by more than float32's rounding."""
    kind = model.device.type
    if torch.is_autocast_enabled(kind):
        kernels = any(getattr(one, "kernels", False) is True for one in module.modules())
        return [kind, torch.get_autocast_dtype(kind), kernels]
    return (
        ["tf32"] if kind == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32" else []
    )
