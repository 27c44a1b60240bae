"""Make a library from any source, or bring it up to date.

A clip whose file has not changed keeps its vectors. The others go by way of the store, where a job
that was stopped also finds what it had done.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import lru_cache, partial
from pathlib import Path
from secrets import token_hex
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from open_clap.audio.arrays import open_audio
from open_clap.audio.decode import DECODER_VERSION
from open_clap.audio.encode import encode_losslessly
from open_clap.audio.excerpt import Excerpt
from open_clap.audio.fit import Clip, covering_clips
from open_clap.audio.recording import Recording
from open_clap.audio.stored import read_log_mel
from open_clap.errors import AudioError, InputError
from open_clap.huggingface import commit_of
from open_clap.io.atomic import new_file, writing_to
from open_clap.io.cache import Stamp, stamp
from open_clap.io.folders import walk
from open_clap.io.store import key_of
from open_clap.io.urls import is_url
from open_clap.outputs import Wanted, file_key, project_distinct, read_clips
from open_clap.search.library import COLUMN, Library, audio_weights, has_model
from open_clap.search.manifest import COPIED, MANIFEST, Manifest, claim_library, note_inputs
from open_clap.weights.history import hub_id
from training.data.clip_reader import ClipReader
from training.data.source import LOG_MEL_SUFFIX, Item, Needs, Source, Subset, warn_of_omissions
from training.data.sources.cache import IndexCache
from training.data.sources.catalog import Catalog
from training.data.sources.spec import CLIP_SUFFIXES, Spec
from training.data.table import USERS, as_text
from training.distributed.console import console
from training.distributed.join import join_world
from training.evaluation.embed import windows_of
from training.jobs.blocks import Blocks, open_blocks
from training.settings.data import usable_cores
from training.settings.sections import BulkSettings

log = logging.getLogger(__name__)

ROWS_AT_ONCE = 1 << 16
PLACE = pa.schema(
    {
        **{"file": pa.large_binary(), "offset": pa.int64(), "size": pa.int64()},
        **{"member": pa.large_string(), "start": pa.float64(), "end": pa.float64()},
        **{"channel": pa.int16(), "seconds": pa.float64(), "windows": pa.int64()},
    }
)
"""Where each clip's audio is, and how it was cut."""
VECTORS = pa.large_list(pa.float16())

Stamps = dict[str, Stamp | None]
UNSETTLED = Stamp(0, 0, 0, 0)
"""Stands for the stamp of a file that had only just changed, and could do so again unseen."""


def index_source(
    settings: BulkSettings, location: str, output: str, words: Sequence[str], command: str
) -> dict[str, Any]:
    """Do the work of `open-clap index`, on every rank. `command` is a hash of its `words`."""
    with join_world(settings.hardware) as world, console(world.is_main):
        folder, data = Path(output).expanduser().resolve(), settings.data
        spec, stamps, model = (
            Spec.parse(location).absolute(),
            Stamps(),
            settings.start.run.pretrained,
        )

        def begin() -> None:
            claim_library(folder)
            with writing_to(folder):
                pass
            stamps.update(_stamps_of_named(words, folder))

        world.on_main(begin)
        log.info("Opening the data")
        catalog = Catalog(data, IndexCache.create(data, usable_cores(), refresh=True))
        needs = Needs(texts=False, everything=True)
        source = world.run_on_all_ranks(lambda: catalog.open(spec, needs=needs))
        warn_of_omissions(source)
        if world.is_main and (table := catalog.table(spec, needs=needs)):
            stamps |= {str(x): _settled_stamp(x) for x in table.files if str(x) not in stamps}
        with open_blocks(settings, world, folder / MANIFEST) as blocks:
            update = Update(blocks, source, folder, stamps)
            new = world.on_main(update.compare)
            embedded, vectors, problems = None, None, list[str]()
            if len(new):
                work = Embedding(blocks, Subset(source, new), folder, catalog.cache.folder)
                embedded, problems = blocks.map(work.source, "source", work)
            num_cached = len(source) - len(new) + blocks.num_cached()
            if len(problems) == len(source):
                raise InputError(f"no clip of {source.name} is usable; {problems[0]}")
            if embedded:
                vectors = blocks.as_array(embedded["vectors"], "vectors", np.float16)

            def finish() -> dict[str, Any]:
                result = {"output": output, **update.write(spec, new, embedded, vectors)}
                result |= {"skipped": [*source.omissions.absent, *source.omissions.bad, *problems]}
                # No stamp shows that a pattern has another match, or that an absent file has come.
                is_local = Path(spec.location).exists() and not is_url(model)
                if is_local and update.is_watched and not source.omissions.dropped:
                    again = result | {"num_cached": result["num_files"], "num_removed": 0}
                    note_inputs(folder, command, stamps, update.unusable, again)
                return result | {"num_cached": num_cached}

            return world.on_main(finish)


def _settled_stamp(path: str | Path) -> Stamp | None:
    return UNSETTLED if (found := stamp(path)) and not found.is_settled else found


def _stamps_of_named(words: Sequence[str], library: Path) -> Iterator[tuple[str, Stamp | None]]:
    """Stamp the files and folders that a command names, and all within those but the library."""
    for name in {part for word in words for part in (word, *re.split("::|=", word)) if part}:
        place = os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111
        found = [*walk(place, lambda _: None)] or [(place, [])] * os.path.exists(place)  # noqa: PTH110
        for parent, names in found:
            if not Path(parent).resolve().is_relative_to(library):
                paths = [parent, *(f"{parent}/{one}" for one in names)]
                yield from zip(paths, map(_settled_stamp, paths), strict=True)


class Embedding:
    """The `Work` that gives a block's rows of `PLACE`, each with its windows' vectors."""

    def __init__(self, blocks: Blocks, source: Source, folder: Path, cache: Path) -> None:
        self.source, self._blocks, self._folder, self._cache = source, blocks, folder, cache
        self._reader = ClipReader.create(blocks.model, [source], blocks.settings.data.read_timeout)
        # Stretches of one file follow each other.
        self._copy_whole = lru_cache(1)(lambda whole, suffix: self._copy(whole.content(), suffix))

    def __call__(self, block: range) -> tuple[dict[str, Any], list[str]]:
        model, outputs, source = self._blocks.model, self._blocks.outputs, self.source
        inputs, problems, seconds = outputs.inputs_of(model), list[str](), dict[int, float]()

        def cut(clip: int) -> Iterable[Clip]:
            seconds[clip], windows = self._open(source.item_in_turn(clip))
            return windows

        def skip(_: int, error: AudioError) -> None:
            problems.append(str(error))

        wanted = {clip: Wanted(source.excerpt(clip), "its windows") for clip in block}
        keys = {clip: file_key(one._replace(how="its seconds")) for clip, one in wanted.items()}
        size = self._blocks.settings.evaluation.eval_batch_size
        read = partial(read_clips, model, cut=cut, skip=skip, batch_size=size)
        rows, pooled = {}, outputs.pool_audio(model, wanted, read)
        for clip, (windows, _) in pooled.items():
            try:
                if (key := keys[clip]) and (known := inputs.get(key)):
                    seconds[clip] = float(known)
                elif clip not in seconds:
                    cut(clip)
                place = self._lasting(source.item(clip))
            except AudioError as error:
                skip(clip, error)
                continue
            if key and not known:
                inputs.put(key, repr(seconds[clip]).encode())
            rows[clip] = {**place, "seconds": seconds[clip], "windows": len(windows)}

        def project(some: Tensor) -> Tensor:
            return model.audio_for_scoring(model.embed_pooled("audio", some))

        joined = torch.cat([pooled[clip].rows for clip in rows] or [torch.zeros(0)])
        if not (vectors := project_distinct(project, joined, model.device).half()).isfinite().all():
            raise InputError("the model's embeddings are not finite: try --precision fp32")
        each = [some.numpy().ravel() for some in vectors.split([len(pooled[x].rows) for x in rows])]
        columns = {"clip": pa.array(rows, pa.int64()), "vectors": pa.array(each, VECTORS)}
        table = pa.Table.from_pylist([*rows.values()], PLACE)
        return columns | dict(zip(PLACE.names, table.columns, strict=True)), problems

    def _open(self, item: Item) -> tuple[float, Iterable[Clip]]:
        """Return a clip's seconds and its windows. Fusion would make one of a whole hour."""
        framing = self._reader.front_end
        if not isinstance(item.audio, Excerpt):
            recording = open_audio(*item.audio, framing)
        elif item.suffix != LOG_MEL_SUFFIX:
            recording = Recording.open(item.audio, framing.sample_rate, fmax=framing.fmax)
        else:
            samples = (len(read_log_mel(item.audio, framing)) - 1) * framing.hop_samples
            return samples / framing.sample_rate, windows_of(item, self._reader)
        plain = replace(framing, data_truncating="rand_trunc")
        return recording.length / framing.sample_rate, covering_clips(recording, plain)

    def _lasting(self, item: Item) -> dict[str, Any]:
        """Say where a clip's audio is. What is in memory or in a cache is copied."""
        if not isinstance(audio := item.audio, Excerpt):
            suffix, content = encode_losslessly(audio.waveform[:, None], audio.rate)
            return {"file": self._copy(content, suffix), "start": 0}
        part = {"start": audio.start, "end": audio.end, "channel": audio.channel}
        if isinstance(file := audio.file, str) and self._cache not in Path(file).parents:
            if not audio.place:
                return {"file": os.fsencode(file), **part}
            if file.endswith(".tar"):
                offset, size = audio.place
                member = {"offset": offset, "size": size, "member": item.file_name}
                return {"file": os.fsencode(file), **member, **part}
        # The decoder goes by a file's content, so any suffix of audio will do.
        suffix = item.suffix if item.suffix in CLIP_SUFFIXES else ".wav"
        whole = Excerpt(file=file, name=item.file_name, place=audio.place)
        return {"file": self._copy_whole(whole, suffix), **part}

    def _copy(self, content: bytes, suffix: str) -> bytes:
        """Name a copy by its content, so that marks still hold after an update."""
        digest = hashlib.sha256(content).hexdigest()
        name = f"{COPIED}/{digest[:2]}/{digest[2:32]}{suffix}"
        if not (path := self._folder / name).exists():
            # Another rank may have the same content.
            with new_file(own := self._blocks.folder / f"copy-{self._blocks.world.rank}") as file:
                file.write_bytes(content)
            with writing_to(path.parent):
                own.replace(path)
        return name.encode()


class Update:
    """What rank 0 does before and after the embedding."""

    def __init__(self, blocks: Blocks, source: Source, folder: Path, stamps: Stamps) -> None:
        self._blocks, self._source, self._folder, self._stamps = blocks, source, folder, stamps
        self._old: Library | None = None
        self.unusable: list[Excerpt] = []
        self.is_watched = False
        """Whether any change to the clips would show in the stamps."""

    def compare(self) -> np.ndarray:
        """Return the indices of the clips that the library lacks, or has in another state."""
        model, self._keys = self._blocks.model, pa.array(self._each_key(), pa.binary())
        claim_library(self._folder)
        # One that is absent or damaged is made anew.
        with suppress(InputError):
            self._old = Library(self._folder)
        self._weights, known = audio_weights(model), self._keys[:0]
        if self._old and has_model(self._old.manifest, self._weights, model):
            known = self._old.clips["key"].combine_chunks()
        self._rows = pc.index_in(self._keys, known, skip_nulls=True).fill_null(-1).to_numpy()
        """Each clip's row in the old library; -1 for a new one."""
        return np.flatnonzero(self._rows < 0)

    def _each_key(self) -> Iterator[bytes | None]:
        """Name each clip by its place and its file's stamp, where that can be relied on."""
        source, stamps = self._source, self._stamps
        if not source.is_indexed:
            yield from [None] * len(source)
            return
        places = [source.column(name) for name in ("file", "offset", "start", "end", "channel")]
        for at in range(0, len(source), ROWS_AT_ONCE):
            some = (column[at : at + ROWS_AT_ONCE].to_pylist() for column in places)
            for file, *part in zip(*some, strict=True):
                if (name := os.fsdecode(file)) not in stamps:
                    stamps[name] = _settled_stamp(name)
                if (found := stamps[name]) is None or found is UNSETTLED:
                    yield None
                else:
                    yield key_of(ascii([DECODER_VERSION, file, part, *found]).encode())

    def write(
        self, spec: Spec, new: np.ndarray, embedded: pa.Table | None, numbers: Any
    ) -> dict[str, Any]:
        """Write an edition with the source's usable clips in their order, and publish it.

        `embedded` has the usable ones of the `new` clips, and `numbers` their vectors end to end.
        """
        source, old, folder, rows = self._source, self._old, self._folder, self._rows.copy()
        # The rows of the new clips follow those of the old library.
        tables = [old.clips.select(PLACE.names)] if old else []
        vectors = [old.vectors if old else np.empty((0, 0), np.float16)]
        if embedded:
            rows[new[embedded["clip"].to_numpy()]] = len(old or ()) + np.arange(len(embedded))
            tables.append(embedded.select(PLACE.names))
            vectors.append(numbers.reshape(pc.sum(embedded["windows"]).as_py(), -1))
        known, usable = pa.concat_tables(tables), np.flatnonzero(rows >= 0)
        clips = known.take(rows[usable]).append_column("key", self._keys.take(usable))
        for name, cells in _columns(source):
            clips = clips.append_column(COLUMN + name, cells.take(usable))
        counts, ends = clips["windows"].to_numpy(), known["windows"].to_numpy().cumsum()
        windows = np.arange(counts.sum()) + np.repeat(ends[rows[usable]] - counts.cumsum(), counts)

        manifest = Manifest(
            edition=token_hex(8),
            source=str(spec),
            model=_lasting_name(str(self._blocks.settings.start.run.pretrained)),
            truncate_dim=self._blocks.settings.evaluation.truncate_dim,
            audio_weights=self._weights,
            front_end=asdict(self._blocks.model.config.front_end),
        )
        of_clips, of_vectors = manifest.files(folder)
        with new_file(of_vectors) as path:
            _write_rows(path, vectors, windows)
        with new_file(of_clips) as path, path.open("wb") as file:  # noqa: SIM117
            with pa.ipc.new_file(file, clips.schema) as writer:
                writer.write_table(clips.combine_chunks())
        manifest.publish(folder)

        has_copies = pc.any(pc.starts_with(clips["file"], COPIED)).as_py()
        self.is_watched = not (has_copies or UNSETTLED in self._stamps.values())
        self.unusable = [*filter(None, map(source.excerpt, np.flatnonzero(rows < 0).tolist()))]
        removed = pc.invert(pc.is_in(_places(old.clips), _places(clips))) if old else []
        num_removed = int(np.count_nonzero(removed))
        log.info("%s has %d clips, and %d were removed", folder, len(clips), num_removed)
        return {"num_files": len(clips), "num_windows": len(windows), "num_removed": num_removed}


def _write_rows(path: Path, arrays: list[np.ndarray], rows: np.ndarray) -> None:
    """Write the `rows` of arrays (rows, dim) that lie end to end, as one .npy file."""
    width = arrays[-1].shape[1]
    with path.open("wb") as file:
        header = {"descr": "<f2", "fortran_order": False, "shape": (len(rows), width)}
        np.lib.format.write_array_header_1_0(file, header)
        for some in np.split(rows, range(ROWS_AT_ONCE, len(rows), ROWS_AT_ONCE)):
            joined, is_new = np.empty((len(some), width), "<f2"), some >= len(arrays[0])
            if not is_new.all():
                joined[~is_new] = arrays[0][some[~is_new]]
            joined[is_new] = arrays[-1][some[is_new] - len(arrays[0])]
            file.write(joined.data)


def _places(clips: pa.Table) -> pa.Array:
    """Spell each clip's place, which stays the same when its file is edited."""
    texts = (clips[name].cast(pa.large_string()) for name in ("member", "start", "end", "channel"))
    parts = [clips["file"], *(one.fill_null("").cast(pa.large_binary()) for one in texts)]
    return pc.binary_join_element_wise(*parts, pa.scalar(b"\0", pa.large_binary())).combine_chunks()


def _columns(source: Source) -> Iterator[tuple[str, pa.Array]]:
    """Yield the columns by name, each with a list of texts, numbers or flags for each clip."""
    ids, captions, labels = (source.column(name) for name in ("id", "captions", "labels"))
    if ids is None:
        texts = pa.large_list(pa.large_string())
        named = [(x.id, x.annotations) for x in map(source.item, range(len(source)))]
        ids = pa.array([name for name, _ in named], pa.large_string())
        captions = pa.array([about.captions for _, about in named], texts)
        labels = pa.array([about.labels for _, about in named], texts)
    own = {"id": pa.LargeListArray.from_arrays(np.arange(len(ids) + 1), ids)}
    own |= {name: x for name, x in {"caption": captions, "label": labels}.items() if len(x.values)}
    users = {name: source.column(USERS + name) for name in source.source_rows(0)[0].cells}
    for name, lists in (own | users).items():
        cells, types = lists.values, pa.types
        if types.is_nested(cells.type):
            cells = pa.array(map(as_text, cells.to_pylist()), pa.large_string())
        elif not (types.is_integer(cells.type) or cells.type in (pa.float64(), pa.bool_())):
            cells = cells.cast(pa.large_string())
        yield name, pa.LargeListArray.from_arrays(lists.offsets, cells)


def _lasting_name(model: str) -> str:
    """Spell a model so that the same weights are found later, and from any folder."""
    if (path := Path(model).expanduser()).exists():
        return str(path.resolve())
    return f"{name}@{commit_of(model)}" if (name := hub_id(model)) else model
