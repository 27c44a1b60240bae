"""Search a library that `open-clap index` has made. No query touches the library's audio."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.arrays import Audio
from open_clap.audio.excerpt import Excerpt
from open_clap.errors import InputError
from open_clap.inference import batched, embed_labels, inferring
from open_clap.messages import first_line, printable
from open_clap.model import CLAP
from open_clap.search.folder import is_sound
from open_clap.search.manifest import MARKS, Manifest
from open_clap.search.marks import Place, fit_marks, read_marks, tidy_label, write_mark
from open_clap.weights.checkpoint import fingerprint
from open_clap.weights.history import TAUGHT, history_of
from open_clap.weights.loading import load

COLUMN = "column:"
"""How the names of the source's columns begin. Each has a list of cells for each clip."""
# So many vectors stay in the processor's cache while they are widened to float32.
ROWS_AT_ONCE, QUERIES_AT_ONCE, SAMPLE = 512, 32, 512

Where = Mapping[str, Any] | np.ndarray | None


class LibraryHit(NamedTuple):
    path: str
    score: float
    """The cosine with the query; once a label has marks, the chance that it fits."""
    onset: float
    offset: float
    """Of the window that matches, in seconds within the file."""
    columns: dict[str, Any]
    key: str
    """Names the window, until the library is next updated."""


def audio_weights(model: CLAP) -> str:
    """Hash the weights that a library's vectors depend on. Any text side may query them."""
    return fingerprint({n: x for n, x in model.state_dict().items() if n.startswith("audio_")})


def has_model(manifest: Manifest, weights: str, model: CLAP) -> bool:
    front_end = asdict(model.config.front_end)
    return weights == manifest.audio_weights and manifest.front_end.items() <= front_end.items()


def _is_student(manifest: Manifest, model: CLAP) -> bool:
    """Whether a model was last trained to give the embeddings of the one that made a library."""
    return history_of(model).stages[-1].facts.get(TAUGHT) == manifest.audio_weights


class Library:
    """A collection's embeddings and columns, mapped from the folder that `open-clap index` wrote.

    It stays as it was when it was opened, whatever an update does meanwhile.
    """

    def __init__(
        self,
        folder: str | Path,
        model: CLAP | str | Path | None = None,
        *,
        device: torch.device | str = "cpu",
        trust_code: bool = False,
    ) -> None:
        """The model is loaded by the first query.

        Args:
            model: by default, the one that made the library. Another needs the same audio
                side, or to be its student.
            device, trust_code: as for `load`.
        """
        self.folder, self._model = Path(folder).expanduser().resolve(), model
        self._options: dict[str, Any] = {"device": device, "trust_code": trust_code}
        self.manifest, self.clips, self.vectors = self._open()
        self.firsts = np.append(0, self.clips["windows"].to_numpy().cumsum())
        """(clips + 1,): the row of each clip's first vector, and the number of rows."""
        if self.vectors.shape[:-1] != (self.firsts[-1],):
            raise InputError(f"{folder} is damaged: run `open-clap index` again")
        names = self.clips.column_names
        self.columns = [name.removeprefix(COLUMN) for name in names if name.startswith(COLUMN)]
        self._windows: dict[Place, int | None] = {}

    def _open(self) -> tuple[Manifest, Any, np.ndarray]:
        import pyarrow as pa

        while True:
            clips, vectors = (manifest := Manifest.read(self.folder)).files(self.folder)
            try:
                with pa.memory_map(os.fsencode(clips)) as file:
                    return manifest, pa.ipc.open_file(file).read_all(), np.load(vectors, "c")
            except (EOFError, OSError, ValueError) as error:
                # If it differs, an update has just taken these files away.
                if Manifest.read(self.folder) == manifest:
                    raise InputError(
                        f"{self.folder} is damaged ({first_line(error)}): run `open-clap index` "
                        "again"
                    ) from error

    def __len__(self) -> int:
        return len(self.clips)

    @cached_property
    def model(self) -> CLAP:
        manifest, model = self.manifest, self._model or self.manifest.model
        name = "this model" if isinstance(model, CLAP) else model
        if not isinstance(model, CLAP):
            try:
                model = load(model, truncate_dim=manifest.truncate_dim, **self._options)
            except InputError as error:
                advice = "" if self._model else "; --pretrained says where the library's model is"
                raise InputError(f"{error}{advice}") from error
        if not (has_model(manifest, audio_weights(model), model) or _is_student(manifest, model)):
            raise InputError(
                f"{self.folder} was made by other weights than those of {name}: run "
                "`open-clap index` with them"
            )
        return model

    # ---- Queries

    def search(
        self,
        query: Audio | LibraryHit,
        top: int = 10,
        *,
        where: Where = None,
        moments: bool = False,
        prompt: str | Sequence[str] = (),
        label: str | None = None,
        doubtful: bool = False,
        sample_rate: float | None = None,
    ) -> list[LibraryHit]:
        """Return the clips that best match a query, each at its best window, best first.

        Args:
            query: a description, an earlier hit, or a recording as `CLAP.embed_audio` takes it.
            where: for each column, a value, a list of values, or a function that tests a cell.
            moments: let one recording give several of its windows.
            prompt: templates with {} for a description, which is otherwise used as it is.
            label: re-rank by this label's marks, and leave out what was marked as wrong.
            doubtful: instead list the unmarked windows for which that label is least certain.
            sample_rate: of an array or a tensor, in Hz.
        """
        (vector,) = self.embed([query], prompt, sample_rate)
        return self.rank(vector, top, where, moments, label, doubtful)

    def search_many(
        self,
        queries: Iterable[Audio | LibraryHit],
        top: int = 10,
        *,
        where: Where = None,
        moments: bool = False,
        prompt: str | Sequence[str] = (),
        sample_rate: float | None = None,
    ) -> list[list[LibraryHit]]:
        """Do `search` for each query, with far fewer passes over the library."""
        allowed, found = self._allowed(where), []
        for some in batched(queries, QUERIES_AT_ONCE):
            for scores in self._scores(self.embed(some, prompt, sample_rate)):
                found.append(self._hits(self._best(scores, top, allowed, moments), scores))
        return found

    def embed(
        self,
        queries: list[Audio | LibraryHit],
        prompt: str | Sequence[str] = (),
        sample_rate: float | None = None,
    ) -> Tensor:
        """Return rows (queries, dim) whose products with the library's vectors are the scores."""
        model, rows = self.model, []
        texts = [one for one in queries if isinstance(one, str) and not is_sound(one)]
        described = dict(zip(texts, self.embed_text(texts, prompt), strict=True)) if texts else {}
        for query in queries:
            if isinstance(query, str) and query in described:
                rows.append(described[query])
                continue
            if isinstance(query, LibraryHit):
                row = torch.tensor(
                    self.vectors[self.window_of(query.key), : model.config.embed_dim]
                )
            else:
                (row,) = model.embed_audio([query], sample_rate=sample_rate).detach().cpu()
            # Under `clap_mlploss`, a vector's second half is only for texts.
            rows.append(F.pad(row.float(), (0, self.vectors.shape[1] - len(row))))
        return torch.stack(rows)

    def embed_text(self, texts: list[str], prompt: str | Sequence[str] = ()) -> Tensor:
        """Do `embed` for descriptions, also those that look like a file's name."""
        with inferring(model := self.model, gradients=False):
            if prompt:
                means = embed_labels(model, texts, prompt)
                return model.text_for_scoring(torch.stack([means[text] for text in texts])).cpu()
            return model.text_for_scoring(model.embed_text(texts)).cpu()

    def rank(
        self,
        query: Tensor,
        top: int,
        where: Where = None,
        moments: bool = False,
        label: str | None = None,
        doubtful: bool = False,
    ) -> list[LibraryHit]:
        """Do `search` for a row from `embed`."""
        allowed, marks = self._allowed(where), self.marks(label) if label else {}
        if not marks:
            if doubtful:
                raise InputError("mark some hits first: the doubt is about a label's marks")
            (scores,) = self._scores(query[None])
            return self._hits(self._best(scores, top, allowed, moments), scores)
        sample = self.vectors[:: -(-len(self.vectors) // SAMPLE)]
        marked, sample = (rows.astype(np.float32) for rows in (self.vectors[[*marks]], sample))
        weights, bias = fit_marks(query.numpy(), marked, np.array([*marks.values()]), sample)
        logits = self._scores(torch.from_numpy(weights).float()[None])[0] + bias
        order = -logits.abs() if doubtful else logits.clone()
        order[[window for window, right in marks.items() if doubtful or not right]] = -torch.inf
        return self._hits(self._best(order, top, allowed, moments), logits.sigmoid())

    def select(self, column: str, test: Callable[[Any], bool]) -> np.ndarray:
        """Say which clips (clips,) have a cell that passes. Each distinct cell is tested once."""
        import pyarrow.compute as pc

        if column not in self.columns:
            known = printable(", ".join(self.columns))
            raise InputError(f"the library has no column {column!r}; its columns are {known}")
        lists = self.clips[COLUMN + column].combine_chunks()
        cells, counts = pc.dictionary_encode(lists.flatten(), "encode"), np.diff(lists.offsets)
        passes = np.array([*map(test, cells.dictionary.to_pylist())], bool)[
            cells.indices.to_numpy()
        ]
        found = (counts == 0) & (not counts.all() and bool(test(None)))
        found[np.arange(len(self)).repeat(counts)[passes]] = True
        return found

    def _allowed(self, where: Where) -> Tensor | None:
        if isinstance(where, Mapping):
            chosen = [self.select(name.lower(), _as_test(wanted)) for name, wanted in where.items()]
            where = np.logical_and.reduce(chosen) if chosen else None
        if not (where is None or isinstance(where, np.ndarray)):
            raise InputError(f"where must be like {{'site': 'north'}}, got {where!r}")
        return None if where is None else torch.from_numpy(where.repeat(np.diff(self.firsts)))

    def _scores(self, queries: Tensor) -> Tensor:
        """Score (queries, windows) exactly, without a copy of the vectors in float32."""
        vectors = torch.from_numpy(self.vectors)
        scores, wide = torch.empty(len(vectors), len(queries)), vectors[:ROWS_AT_ONCE].float()
        columns = queries.float().T.contiguous()
        for rows, out in zip(vectors.split(ROWS_AT_ONCE), scores.split(ROWS_AT_ONCE), strict=True):
            torch.mm(wide[: len(rows)].copy_(rows), columns, out=out)
        return scores.T

    def _best(self, scores: Tensor, top: int, allowed: Tensor | None, moments: bool) -> list[int]:
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}")
        scores, count = scores if allowed is None else scores.where(allowed, -torch.inf), top
        while True:
            values, places = (one.numpy() for one in scores.topk(min(count, len(scores))))
            windows = places[np.lexsort((places, -values))][values > -np.inf]
            is_all, owners = len(windows) < count, self.firsts.searchsorted(windows, "right")
            if not moments:
                windows = windows[np.sort(np.unique(owners, return_index=True)[1])]
            if is_all or len(windows) >= top:
                return windows[:top].tolist()
            count *= 8

    def _hits(self, windows: list[int], scores: Tensor) -> list[LibraryHit]:
        return [self.hit(window, float(scores[window])) for window in windows]

    # ---- Windows

    def hit(self, window: int, score: float = np.nan) -> LibraryHit:
        row, onset, offset = self._locate(window)
        cells = {name: row[COLUMN + name] for name in self.columns}
        columns = {
            name: some[0] if len(some) == 1 else some for name, some in cells.items() if some
        }
        if row["channel"] is not None:
            columns.setdefault("channel", row["channel"])
        path, key = os.path.join(self.folder, _name(row)), f"{self.manifest.edition}-{window}"  # noqa: PTH118
        return LibraryHit(path, score, onset, offset, columns, key)

    def window_of(self, key: str) -> int:
        edition, _, number = key.partition("-")
        with suppress(ValueError):
            if edition == self.manifest.edition and 0 <= int(number) < len(self.vectors):
                return int(number)
        raise InputError(
            "this hit is not in the library, which may have been updated: search again"
        )

    def excerpt(self, window: int) -> Excerpt:
        """Say where a window's audio is."""
        row, onset, offset = self._locate(window)
        place = None if row["offset"] is None else (row["offset"], row["size"])
        file = str(self.folder / os.fsdecode(row["file"]))
        whole = Excerpt(file=file, name=_name(row), place=place, channel=row["channel"])
        return whole.cut(*((onset, offset) if row["windows"] > 1 else (row["start"], row["end"])))

    def _locate(self, window: int) -> tuple[dict[str, Any], float, float]:
        """Return a window's clip, and its onset and offset. A clip's windows are evenly spaced."""
        clip = self.firsts.searchsorted(window, "right") - 1
        (row,) = self.clips.slice(clip, 1).to_pylist()
        gaps, seconds = row["windows"] - 1, row["seconds"]
        length = self.manifest.front_end["clip_seconds"] if gaps else seconds
        onset = row["start"] + int(window - self.firsts[clip]) * (seconds - length) / max(gaps, 1)
        return row, round(onset, 3), round(onset + length, 3)

    # ---- Marks

    def mark(self, hit: LibraryHit, label: str, right: bool | None = True) -> None:
        """Record in `marks.csv` that a label is right or wrong for a hit. None takes that back."""
        window, label, path = self.window_of(hit.key), tidy_label(label), self.folder / MARKS
        audio = self.excerpt(window)
        start = audio.start if audio.start or audio.end is not None else None
        place = Place(_name(self._locate(window)[0]), start, audio.end, audio.channel)
        self._windows[place] = window
        places = [one.place for one in read_marks(path) if one.place.audio == place.audio]
        old = [one for one, at in self._find(places).items() if at == window]
        write_mark(path, [*old, place], place, label, right)

    def marks(self, label: str) -> dict[int, bool]:
        """Map the windows that have a label's marks to whether it is right, oldest first."""
        label = tidy_label(label)
        own = [one for one in read_marks(self.folder / MARKS) if one.label == label]
        windows = self._find([one.place for one in own])
        return {at: one.is_right for one in own if (at := windows[one.place]) is not None}

    def _find(self, places: list[Place]) -> dict[Place, int | None]:
        """Find each place's window. A marked clip may since have gone, or been cut anew."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if new := {*places} - self._windows.keys():
            clips, files = self.clips, [os.fsencode(one.audio) for one in new]
            shards = [name.rpartition(b".tar#")[0] + b".tar" for name in files]
            has_file = pc.is_in(clips["file"], pa.array([*files, *shards], pa.large_binary()))
            numbers = np.flatnonzero(has_file.to_numpy())
            rows = clips.select(["file", "member", "channel", "start", "seconds"]).take(numbers)
            by_audio: dict[tuple[str, int | None], list[tuple[int, float, float]]] = {}
            for clip, row in zip(numbers.tolist(), rows.to_pylist(), strict=True):
                span = clip, row["start"], row["start"] + row["seconds"]
                by_audio.setdefault((_name(row), row["channel"]), []).append(span)
            for place in new:
                spans = by_audio.get((place.audio, place.channel), [])
                self._windows[place] = self._nearest(place, spans)
        return {place: self._windows[place] for place in places}

    def _nearest(self, place: Place, spans: list[tuple[int, float, float]]) -> int | None:
        """Among clips with their starts and ends, find the window that is most like a place."""
        onset, distances = place.start or 0, {}
        for clip, start, end in spans:
            offset = end if place.end is None else place.end
            if start <= (onset + offset) / 2 <= end:
                gaps = self.firsts[clip + 1] - self.firsts[clip] - 1
                length = self.manifest.front_end["clip_seconds"] if gaps else end - start
                onsets = np.linspace(start, end - length, gaps + 1)
                errors = abs(onsets - onset) + abs(onsets + length - offset)
                distances[int(self.firsts[clip] + errors.argmin())] = errors.min()
        return min(distances, key=distances.__getitem__, default=None)


def _name(row: Mapping[str, Any]) -> str:
    """Spell a clip's audio as a table does. That of a copy is relative to the library."""
    return os.fsdecode(row["file"]) + (f"#{row['member']}" if row["member"] else "")


def _as_test(wanted: Any) -> Callable[[Any], bool]:
    if callable(wanted):
        return wanted
    values = [*wanted] if isinstance(wanted, list | tuple | set) else [wanted]
    # The numbers of a CSV file are texts.
    return lambda cell: cell in values or cell in map(str, values)
