"""Make and open sources of every kind."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np

from open_clap import FrontEndConfig
from tests.support.models import FRONT_END
from tests.support.sounds import write_wav
from training.data.clip_reader import ClipReader
from training.data.sources.cache import IndexCache
from training.data.sources.catalog import Catalog
from training.data.sources.spec import Spec
from training.data.workers import Deadline
from training.settings.flags import parse_settings


def catalog(*flags, workers=0):
    config = parse_settings([*map(str, flags)]).data
    return Catalog(config, IndexCache.create(config, workers))


def open_source(spec, *flags, training=False):
    return catalog(*flags).open(Spec.parse(str(spec)), training=training)


def reader(timeout=60, as_log_mels=False, **changes):
    return ClipReader(FrontEndConfig(**FRONT_END | changes), Deadline(timeout), as_log_mels)


def items(source):
    return [source.item(index) for index in range(len(source))]


def contents(source):
    """For sources whose files hold a few letters in place of audio."""
    return [
        (item.audio.content().decode(), item.annotations.captions, item.annotations.labels)
        for item in items(source)
    ]


def write_files(folder, files):
    """`files` maps paths to contents, or lists paths whose content is to be the path."""
    for name, content in (files if isinstance(files, dict) else {n: n for n in files}).items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_tar(path, members):
    """`members` are pairs of a name and bytes, text, or data to write as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            content = content if isinstance(content, str | bytes) else json.dumps(content)
            content = content.encode() if isinstance(content, str) else content
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path


def write_shards(folder, sizes, listed=True):
    """Clip n is captioned `n`, and all its samples are n / 32768. Every shard has the same keys."""
    clips = iter(range(sum(sizes)))
    for shard, size in enumerate(sizes):
        members = []
        for key, clip in zip(range(size), clips, strict=False):
            write_wav(file := io.BytesIO(), np.full(800, clip / 32768), 16000)
            members += [(f"{key}.wav", file.getvalue()), (f"{key}.json", {"text": [str(clip)]})]
        write_tar(folder / f"{shard}.tar", members)
    if listed:
        (folder / "sizes.json").write_text(json.dumps({f"{n}.tar": s for n, s in enumerate(sizes)}))
    return folder


def numbers(batch):
    """Which clips of `write_shards` a batch holds; their captions must agree."""
    heard = (batch.audio[:, 0] * 32768).round().long().tolist()
    assert heard == [int(bytes(t for t in row if t < 256)) for row in batch.ids.tolist()]
    return heard
