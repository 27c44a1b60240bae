"""Write a source as WebDataset shards, each of which appears whole and stays while its clips do."""

import filecmp
import io
import json
import logging
import sys
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np
import torch
from tqdm import tqdm

from open_clap.audio.decode import Waveform, resample, stream_audio, stream_channels
from open_clap.audio.encode import encode_chunks, fits_flac, to_16_bits
from open_clap.audio.excerpt import Excerpt
from open_clap.audio.frames import read_header
from open_clap.audio.logmel import LogMel
from open_clap.audio.stored import describe_log_mels, read_log_mel, save_log_mel
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError, InputError
from open_clap.io.atomic import naming_write_errors, partial_path, publish, write_text
from open_clap.io.cache import name_of, stamp_of_files
from open_clap.io.claims import locked
from open_clap.io.folders import local_scratch
from open_clap.messages import printable
from training.data.augment.events import check_times
from training.data.order import Clips, Shuffled
from training.data.source import LOG_MEL_SUFFIX, Item, Needs, Samples, Source
from training.data.sources.cache import IndexCache
from training.data.sources.catalog import Catalog
from training.data.sources.selection import Exclusions
from training.data.sources.shards import FORMAT_VERSION, PLAN_FILE, SIZES_FILE, read_plan
from training.data.sources.sidecars import EVENT_KEYS
from training.data.sources.spec import CLIP_SUFFIXES, Spec
from training.data.workers import Deadline, in_workers
from training.settings.data import DataConfig, usable_cores

log = logging.getLogger(__name__)

# ---- The two files that stand for a clip in a shard.

LAION_RATE = 48000
HELD_BYTES = 1 << 25


@dataclass(frozen=True, kw_only=True)
class Members:
    form: str
    """`original`, `laion` or `features`."""
    front_end: FrontEndConfig
    prompts: Sequence[str]
    description: dict[str, object] | None
    """How the log-mels, if there are any, are or were made."""

    def of(self, item: Item, cells: Mapping[str, Any]) -> dict[str, IO[bytes]]:
        """The files by suffix. Every clip is decoded, so a bad one raises its `AudioError`."""
        texts = item.annotations
        # LAION-CLAP makes no captions from labels.
        captions = texts.texts(self.prompts) if self.form == "laion" else texts.captions
        fields: dict[str, object] = {"id": item.id, "text": captions, "tag": texts.labels}
        if texts.events is not None:
            fields["events"] = [dict(zip(EVENT_KEYS, one, strict=False)) for one in texts.events]
        # JSON has no NaN.
        if cells := {name: one for name, one in cells.items() if one is not None and one == one}:
            fields["columns"] = cells
        # The caller closes it. A long recording waits on disk.
        content = SpooledTemporaryFile(HELD_BYTES, dir=self._scratch)  # noqa: SIM115
        suffix = self._write_audio(item, content)
        if suffix == LOG_MEL_SUFFIX and self.description:
            fields["front_end"] = self.description
        return {suffix: content, ".json": io.BytesIO(json.dumps(fields, default=str).encode())}

    def _write_audio(self, item: Item, file: IO[bytes]) -> str:
        """Write a clip in pieces, and return its suffix."""
        audio = item.audio
        if self.form == "laion":
            chunks = (
                to_16_bits(chunk)[:, None] for chunk in _mono(audio, LAION_RATE, LAION_RATE / 2)
            )
            return encode_chunks(chunks, LAION_RATE, file, as_flac=True)
        if self.form == "features":
            tensors = map(
                torch.from_numpy, _mono(audio, self.front_end.sample_rate, self.front_end.fmax)
            )
            save_log_mel(tensors, self._log_mel, file)
            return LOG_MEL_SUFFIX
        if isinstance(audio, Samples):
            samples = audio.waveform[:, None]
            return encode_chunks([samples], audio.rate, file, fits_flac(samples))
        if item.suffix == LOG_MEL_SUFFIX:
            log_mel = read_log_mel(audio, None if audio.is_whole else self.front_end)
            if not audio.is_whole:
                np.save(file, log_mel.numpy())
                return LOG_MEL_SUFFIX
        else:
            for _ in stream_audio(audio, read_header(audio).rate or LAION_RATE):
                pass
        if audio.is_whole and item.suffix in CLIP_SUFFIXES:
            for block in audio.blocks():
                file.write(block)
            return item.suffix
        forms = {(rate, one.shape[1], fits_flac(one)) for rate, one in stream_channels(audio)}
        if len({form[:2] for form in forms}) > 1:
            raise AudioError(f"{audio.name}: changes its rate or channels part-way")
        rate, _, as_flac = min(forms)
        return encode_chunks((one for _, one in stream_channels(audio)), rate, file, as_flac)

    @cached_property
    def _scratch(self) -> str | None:
        return str(folder) if (folder := local_scratch()) else None

    @cached_property
    def _log_mel(self) -> LogMel:
        return LogMel(self.front_end)


def _mono(audio: Excerpt | Samples, rate: int, fmax: float) -> Iterable[Waveform]:
    if isinstance(audio, Samples):
        return [resample(*audio, rate)]
    return stream_audio(audio, rate, fmax=fmax)


# ---- Write a source as shards, each of which appears whole and stays while its clips do.

PROBLEMS_FILE = "left_out.txt"
LOCK_FILE = ".lock"
# Of every member, so that the same clips give the same bytes: the year 2000.
TIME = 946_684_800
SECONDS_IN_A_TIMEOUT = 600


def pack_source(
    config: DataConfig,
    front_end: FrontEndConfig,
    source: str,
    output: Path,
    form: str,
    shard_size: int,
    shuffle_seed: int | None,
) -> dict[str, object]:
    workers = config.workers_or(usable_cores())
    catalog = Catalog(config, IndexCache.create(config, workers))
    spec = Spec.parse(source)
    clips = catalog.open(spec, needs=Needs(events=config.label_times == "follow"))
    clips = Exclusions.read(config.exclude, catalog).apply(clips, spec)
    members = _members(clips, form, config, front_end)
    late = 0 if clips.has_log_mels else check_times(clips, front_end, config)
    plan = {
        "format_version": FORMAT_VERSION,
        "source": clips.fingerprint,
        "form": form,
        "front_end": members.description,
        "prompts": list(members.prompts) if form == "laion" else None,
        "shard_size": shard_size,
        "shuffle": shuffle_seed,
    }
    order = np.arange(len(clips))
    if shuffle_seed is not None and len(clips):
        order = Shuffled(len(clips), shuffle_seed).take(0, len(clips))
    writer = _Writer(clips, order, shard_size, members, Deadline(config.read_timeout), output)
    numbers = range(-(-len(clips) // shard_size))

    with _claimed(output, plan):
        results = in_workers(writer.write, numbers, min(workers, len(numbers)))
        shards = list(tqdm(results, total=len(numbers), unit="shard", disable=None))
        sizes = {shard["name"]: shard["clips"] for shard in shards if shard["clips"]}
        failed = [problem for shard in shards for problem in shard["problems"]]
        problems = [*clips.omissions.absent, *clips.omissions.bad, *failed]
        lines = "".join(f"{printable(problem)}\n" for problem in problems)
        (output / PROBLEMS_FILE).unlink(missing_ok=True)
        if problems:
            write_text(output / PROBLEMS_FILE, lines)
            print(f"Left out, as {output / PROBLEMS_FILE} lists:", file=sys.stderr)
            print(*lines.splitlines()[:20], sep="\n", file=sys.stderr)
        bad, total = len(failed) + clips.omissions.lost, len(clips) + clips.omissions.lost
        if not sizes or config.too_many_bad(bad, total):
            raise InputError(
                f"{bad} of the {total} clips in {clips.name} are bad; with a higher "
                "--max-bad-fraction the same command keeps the others"
            )
        write_text(output / SIZES_FILE, json.dumps(sizes, indent=2) + "\n")
    return {
        "output": str(output),
        "num_samples": sum(sizes.values()),
        "num_bad": len(failed) + clips.omissions.dropped,
        "num_shards": len(sizes),
        **({"num_events_beyond_end": late} if late else {}),
    }


def _members(clips: Source, form: str, config: DataConfig, front_end: FrontEndConfig) -> Members:
    if clips.has_log_mels and form != "original":
        raise InputError(f"--{form} needs audio, but {clips.name} holds log-mels")
    if len(clips.front_ends) > 1:
        raise InputError(f"the log-mels in {clips.name} come from different front ends")
    description = json.loads(clips.front_ends[0]) if clips.front_ends else None
    return Members(
        form=form,
        front_end=front_end,
        prompts=config.prompt,
        description=describe_log_mels(front_end) if form == "features" else description,
    )


@contextmanager
def _claimed(output: Path, plan: dict[str, Any]) -> Iterator[None]:
    """Take a new folder, or one that the same job began."""
    path = output / PLAN_FILE
    try:
        if not path.exists() and output.exists() and any(output.glob("[!.]*")):
            raise InputError(f"{output} is not empty: choose another --output")
        with locked(output / LOCK_FILE, f"another job is packing into {output}"):
            if not (earlier := read_plan(output)):
                write_text(path, json.dumps(plan, indent=2) + "\n")
            elif changed := [key for key in plan if plan[key] != earlier.get(key)]:
                raise InputError(
                    f"{output} holds a pack with another {', '.join(changed)}: choose a new folder"
                )
            yield
    except OSError as error:
        raise InputError(f"cannot pack into {output}: {error}") from error


@dataclass(frozen=True)
class _Writer:
    source: Source
    order: Clips
    shard_size: int
    members: Members
    deadline: Deadline
    folder: Path

    def write(self, number: int) -> dict[str, Any]:
        """Return the shard's name, its number of clips, and why any others were left out."""
        path = self.folder / f"{number:06}.tar"
        receipt = self.folder / f".{number:06}.json"
        places = range(len(self.order))[number * self.shard_size :][: self.shard_size]
        items = [*map(self._item, places)] if self.source.is_indexed else []
        files = (item.audio.file for item, _ in items if isinstance(item.audio, Excerpt))
        others = [(item.id, cells) for item, cells in items]
        made_from = name_of(stamp_of_files(dict.fromkeys(files)), others)
        with suppress(OSError, ValueError):
            kept = json.loads(receipt.read_bytes())
            # The first release kept no stamp. A clip that was left out may be readable now.
            if path.exists() and not kept["problems"] and kept.get("files", made_from) == made_from:
                return kept
        try:
            with naming_write_errors(f"cannot write {path}"):
                problems = self._fill(partial_path(path), places)
                clips = len(places) - len(problems)
                result = {
                    "name": path.name,
                    "clips": clips,
                    "problems": problems,
                    "files": made_from,
                }
                # A shard that has come out the same stays, for the runs that are reading it.
                if not (path.exists() and filecmp.cmp(path, partial_path(path), shallow=False)):
                    (self.folder / SIZES_FILE).unlink(missing_ok=True)
                    path.unlink(missing_ok=True)
                write_text(receipt, json.dumps(result))
                if clips and not path.exists():
                    publish(path)
        finally:
            partial_path(path).unlink(missing_ok=True)
        return result

    def _item(self, place: int) -> tuple[Item, Mapping[str, Any]]:
        """Return a clip, and its first row's cells in the user's other columns."""
        clip = int(self.order[place])
        item = self.source.item(clip)
        if not self.source.is_indexed:
            return item, {}
        rows = self.source.source_rows(clip)
        # In the source's order, and not the events', for a run that reads no times.
        labels = [*dict.fromkeys(label for row in rows for label in row.annotations.labels)]
        return item._replace(annotations=replace(item.annotations, labels=labels)), rows[0].cells

    def _deadline_for(self, item: Item) -> Deadline:
        """Give a long recording more time, since all of it is decoded."""
        if isinstance(item.audio, Samples) or item.suffix == LOG_MEL_SUFFIX:
            return self.deadline
        seconds = self.deadline.run(partial(read_header, item.audio), item.file_name).seconds or 0
        times = seconds / SECONDS_IN_A_TIMEOUT
        return Deadline(times * self.deadline.seconds) if times > 1 else self.deadline

    def _fill(self, path: Path, places: range) -> list[str]:
        """Write the clips at these places of the pack. Say why any are left out."""
        from webdataset import TarWriter

        problems = []
        with path.open("wb") as file, TarWriter(file, "", "", encoder=False, mtime=TIME) as writer:
            for place in places:
                item, cells = self._item(place)
                try:
                    read = partial(self.members.of, item, cells)
                    files = self._deadline_for(item).run(read, item.file_name)
                except AudioError as error:
                    problems.append(str(error))
                    continue
                # Numbers, since a dot or a repeat in an id would confuse other readers.
                for suffix, content in files.items():
                    with content:
                        _add(writer, f"{place:09}", suffix, content)
        return problems


def _add(writer: Any, key: str, suffix: str, content: IO[bytes]) -> None:
    """Add a member to a shard. A long one goes in pieces, as `TarWriter.write` would hold it."""
    size = content.seek(0, io.SEEK_END)
    content.seek(0)
    if size <= HELD_BYTES:
        writer.write({"__key__": key, suffix[1:]: content.read()})
        return
    header = tarfile.TarInfo(key + suffix)
    header.size, header.mtime, header.mode = size, TIME, writer.mode
    writer.tarstream.addfile(header, content)
