"""Search a folder of recordings: for whole files, or for moments within them."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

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
from open_clap.inference import inferring
from open_clap.model import CLAP
from open_clap.search_cache import fingerprint, open_cache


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

    Each query first embeds the files that are new or have changed, and decodes no others. Leave the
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
            cache: the folder for the embeddings; by default `~/.cache/open_clap/search`.
        """
        self._model, self._folder, self._batch_size = model, str(folder), batch_size
        self._cache = Path(cache).expanduser() if cache else None
        self._fingerprint = fingerprint(model)
        self.num_files = self.num_cached = 0
        """The usable files of the last query, and how many of them it did not have to decode."""
        self.skipped: list[str] = []
        """The files that the last query could not decode."""

    @cached_property
    def scorer(self) -> FrameScorer:
        return FrameScorer.create(self._model, batch_size=self._batch_size)

    def search(self, query: str | Path, top: int = 10) -> list[Hit]:
        """Return the files that best match a description or an audio file, best first."""
        model, paths = self._model, self._begin(top)
        by_sound = isinstance(query, Path) or has_audio_suffix(query)
        wanted = model.embed_audio(query) if by_sound else model.embed_text(str(query))
        with open_cache(self._fingerprint, self._cache, paths) as stored:
            rows = {path: row for path in paths if (row := stored.get(path)) is not None}
            self.num_cached, new = len(rows), [path for path in paths if path not in rows]
            for path, embedding in embed_files(model, new, self._batch_size, self.skipped):
                rows[path] = embedding.cpu().numpy()
                stored.put(path, rows[path])
        self._end(paths)

        usable = sorted(rows)
        found = torch.from_numpy(np.stack([rows[path] for path in usable])).to(wanted)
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
        if isinstance(query, Path) or has_audio_suffix(query):
            raise InputError(f"moments are found by a description, and not by a sound: {query}")
        model, paths, scorer = self._model, self._begin(top), self.scorer
        best: list[Moment] = []
        with (
            inferring(model, gradients=False),
            open_cache(self._fingerprint, self._cache, paths) as stored,
        ):
            column = scorer.phrases(query, prompt)[:, 0].numpy()
            new = [path for path in paths if stored.seconds(path) is None]
            self.num_cached = len(paths) - len(new)
            opened = open_files(model, new, self.skipped)
            keyed = (((path, scorer.edges(one)[-1]), one) for path, one in opened)
            for (path, seconds), pieces in scorer.rows(keyed, progress=None):
                stored.put_frames(path, seconds, (rows.numpy() for rows in pieces))
            for path in paths:
                if (seconds := stored.seconds(path)) is not None:
                    found = peaks(_logits(stored.frames(path), column), frame_edges(seconds), top)
                    best += [Moment(path, *one) for one in found]
                    # By their logits, since many scores round to 1.
                    best = sorted(best, key=lambda hit: -hit.score)[:top]
        self._end(paths)
        return [hit._replace(score=torch.tensor(hit.score).sigmoid().item()) for hit in best]

    def _begin(self, top: int) -> list[str]:
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}")
        self.skipped = []
        return find_audio([self._folder])

    def _end(self, paths: Sequence[str]) -> None:
        require_some_usable(paths, self.skipped)
        self.num_files = len(paths) - len(self.skipped)


def _logits(pieces: Iterable[np.ndarray], column: np.ndarray) -> np.ndarray:
    return np.concatenate([rows.reshape(-1, len(column)) @ column for rows in pieces])
