"""Search a folder of recordings: for whole files, or for moments within them."""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from open_clap.audio.arrays import Audio
from open_clap.audio.excerpt import Excerpt
from open_clap.detection import FrameScorer
from open_clap.errors import InputError
from open_clap.events import frame_edges, peaks
from open_clap.files import (
    embed_files,
    find_audio,
    has_audio_suffix,
    open_files,
    require_some_usable,
)
from open_clap.inference import batched, inferring
from open_clap.io.cache import stamp
from open_clap.io.store import Store, key_of
from open_clap.model import CLAP
from open_clap.outputs import TowerOutputs, Wanted, file_key

CLIPS_IN_A_PIECE, HEAD = 32, struct.Struct("<dq")


class Hit(NamedTuple):
    path: str
    score: float
    """The cosine with the query."""


class Moment(NamedTuple):
    path: str
    onset: float
    offset: float
    score: float
    """In [0, 1], as from `CLAP.frame_scores`."""


class SearchIndex:
    """The embeddings of a folder's recordings, which are kept on disk between queries and programs.

    Each query first embeds the sounds that no command has yet given to this model. Leave the
    model's weights as they are while the index is in use.
    """

    def __init__(
        self,
        model: CLAP,
        folder: str | Path,
        *,
        cache: str | Path | None = None,
        batch_size: int | None = None,
    ) -> None:
        """Nothing is read yet.

        Args:
            folder: is looked through with its subfolders. It may also be one file.
            cache: the folder for the embeddings; by default `~/.cache/open_clap/outputs`.
        """
        self._model, self._folder, self._batch_size = model, str(folder), batch_size
        self._outputs = TowerOutputs(cache)
        self.num_files = self.num_cached = 0
        """The usable files of the last query, and how many of them it did not have to embed."""
        self.skipped: list[str] = []
        """The files that the last query could not decode."""

    @cached_property
    def scorer(self) -> FrameScorer:
        return FrameScorer.create(self._model, batch_size=self._batch_size)

    def search(self, query: Audio, top: int = 10, *, sample_rate: float | None = None) -> list[Hit]:
        """Return the files that best match a description or a sound, best first.

        Args:
            query: a description, or a recording as `CLAP.embed_audio` takes it.
            sample_rate: of an array or a tensor, in Hz.
        """
        model, paths, outputs = self._model, self._begin(top), self._outputs
        if by_sound := is_sound(query):
            wanted = model.embed_audio([query], sample_rate=sample_rate).detach()
        else:
            wanted = model.embed_text(str(query))
        before = outputs.num_cached
        rows = dict(embed_files(model, paths, self._batch_size, self.skipped, outputs))
        self.num_cached = outputs.num_cached - before
        self._end(paths)

        usable = sorted(rows)
        found = torch.stack([rows[path] for path in usable]).to(wanted)
        matrix = found @ wanted.T if by_sound else model.similarities(found, wanted)
        scores = matrix[:, 0].numpy(force=True)
        return [Hit(usable[i], float(scores[i])) for i in np.argsort(-scores, kind="stable")[:top]]

    def moments(
        self, query: str, top: int = 10, *, prompt: str | Sequence[str] = ()
    ) -> list[Moment]:
        """Return the stretches in which a phrase is most surely heard, best first.

        Args:
            prompt: templates with {} for the phrase, as for `CLAP.frame_scores`.
        """
        if is_sound(query):
            raise InputError("moments are found by a description, and not by a sound")
        model, paths, scorer = self._model, self._begin(top), self.scorer
        best: list[Moment] = []
        with inferring(model, gradients=False), self._outputs:
            column = scorer.phrases(query, prompt)[:, 0].numpy()
            for path, seconds, logits in self._frame_logits(paths, column):
                best += [Moment(path, *one) for one in peaks(logits, frame_edges(seconds), top)]
                # By their logits, since many scores round to 1.
                best = sorted(best, key=lambda hit: (-hit.score, hit.path))[:top]
        self._end(paths)
        return [hit._replace(score=torch.tensor(hit.score).sigmoid().item()) for hit in best]

    def _frame_logits(
        self, paths: Sequence[str], column: np.ndarray
    ) -> Iterator[tuple[str, float, np.ndarray]]:
        """Yield each usable file, its seconds and its logits (frames,), the stored ones first.

        A file's rows are stored in pieces, in float16, and then its seconds and number of pieces.
        """
        model, scorer = self._model, self.scorer
        store = self._outputs.store_of(model, None, scorer.windows)
        inputs = self._outputs.inputs_of(model)

        def logits(piece: bytes) -> np.ndarray:
            return np.frombuffer(piece, "<f2").astype(np.float32).reshape(-1, len(column)) @ column

        new = {}
        for path in paths:
            before, key = stamp(path), _content_key(path, inputs)
            seconds, count = HEAD.unpack(head) if (head := key and store.get(key)) else (0, 0)
            pieces = (store.get(key_of(key, b"%d" % n)) for n in range(count))
            found = [logits(piece) for piece in pieces if piece]
            if count and len(found) == count:
                yield path, seconds, np.concatenate(found)
            else:
                new[path] = key, before
        self.num_cached = len(paths) - len(new)

        opened = open_files(model, [*new], self.skipped)
        keyed = (((path, scorer.edges(one)[-1]), one) for path, one in opened)
        for (path, seconds), rows in scorer.rows(keyed, progress=None):
            (key, before), found = new[path], []
            for number, some in enumerate(batched(rows, CLIPS_IN_A_PIECE)):
                values = torch.cat(some).numpy().astype("<f2")
                found.append(logits(piece := values.tobytes()))
                # A file that has changed since it was hashed no longer has that name.
                key = key if stamp(path) == before and np.isfinite(values).all() else None
                if key:
                    store.put(key_of(key, b"%d" % number), piece)
            if key:
                store.put(key, HEAD.pack(seconds, len(found)))
            yield path, seconds, np.concatenate(found)

    def _begin(self, top: int) -> list[str]:
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}")
        self.skipped = []
        return find_audio([self._folder])

    def _end(self, paths: Sequence[str]) -> None:
        require_some_usable(paths, self.skipped)
        self.num_files = len(paths) - len(self.skipped)


def is_sound(query: Audio) -> bool:
    return not isinstance(query, str) or has_audio_suffix(query)


def _content_key(path: str, inputs: Store) -> bytes | None:
    """Hash a file's bytes, unless it is known by its stamp. Return None if it cannot be read."""
    known = file_key(Wanted(Excerpt.of(path), "its bytes"))
    if key := known and inputs.get(known):
        return key
    with suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                key = key_of(hashlib.file_digest(file, "sha256").digest())
    if key and known:
        inputs.put(known, key)
    return key or None
