"""Say when a sound happens, in recordings of any length. Two functions are methods of `CLAP`."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.arrays import Audio, open_audio
from open_clap.audio.fit import Clip, filled
from open_clap.audio.recording import Recording
from open_clap.config import DEFAULT_PROMPT
from open_clap.errors import InputError
from open_clap.events import (
    FRAMES_PER_SECOND,
    THRESHOLD,
    Event,
    events_above,
    frame_centres,
    frame_edges,
    require_threshold,
    smoothed,
)
from open_clap.frame_head import Frames, frames_in_a_clip
from open_clap.inference import (
    Encoder,
    Key,
    embed_labels,
    encode_in_batches,
    inferring,
    strings,
    window_samples,
    window_starts,
)
from open_clap.messages import bar

log = logging.getLogger(__name__)

WINDOW_SECONDS = 1.0
# The frames in this share of a clip, at each end, are left to the clip that overlaps it.
MARGIN = 0.1
RIVALS = (
    *("silence", "noise", "speech", "music", "a person", "an animal", "birds", "insects"),
    *("a vehicle", "a machine", "a tool", "an alarm", "knocking", "footsteps", "water", "wind"),
)
"""With sliding windows, a phrase scores 0.5 where it fits as well as these do on average."""


class FrameEncoder(Encoder, Protocol):
    def encode_frames(self, audio: Tensor, lengths: Tensor) -> Frames: ...


class FrameScores(NamedTuple):
    times: Tensor
    """(frames,), each frame's centre in seconds."""
    scores: Tensor
    """(frames, phrases), in [0, 1]. No phrase's scores depend on the others."""


def frame_scores(
    model: FrameEncoder,
    audio: Audio,
    phrases: str | Iterable[str],
    *,
    prompt: str | Sequence[str] = (),
    window_seconds: float | None = None,
    hop_seconds: float | None = None,
    sample_rate: float | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> FrameScores:
    """Score how surely each phrase is heard in each tenth of a second of one recording.

    Args:
        prompt: templates with {} for the phrase, as for `classify`.
        window_seconds, hop_seconds: answer by sliding windows, as a model with no frame head must.
            By default they last a second, and overlap by half.
    """
    scorer = FrameScorer.create(model, window_seconds, hop_seconds, batch_size)
    edges, scores = _scored(scorer, audio, phrases, prompt, sample_rate, progress)
    return FrameScores(torch.from_numpy(frame_centres(edges)), torch.from_numpy(scores))


def detect(
    model: FrameEncoder,
    audio: Audio,
    phrases: str | Iterable[str],
    *,
    threshold: float = THRESHOLD,
    prompt: str | Sequence[str] = (),
    window_seconds: float | None = None,
    hop_seconds: float | None = None,
    sample_rate: float | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> list[Event]:
    """Find when each phrase is heard in one recording. The arguments are `frame_scores`'s.

    Returns:
        By onset, an event for each run of frames whose smoothed scores are above `threshold`.
    """
    require_threshold(threshold)
    labels = [*dict.fromkeys(strings(phrases, "phrase"))]
    scorer = FrameScorer.create(model, window_seconds, hop_seconds, batch_size)
    edges, scores = _scored(scorer, audio, labels, prompt, sample_rate, progress)
    return events_above(threshold, smoothed(scores), labels, edges)


@dataclass(frozen=True)
class FrameScorer:
    """Turns recordings into a row for each frame, and phrases into columns.

    Their products are logits, so rows can be stored, and scored later for any phrase. Use it within
    `inferring`.
    """

    model: FrameEncoder
    windows: tuple[int, int] | None
    """The samples of a sliding window and of its hop; None for the frame head."""
    batch_size: int | None = None

    @classmethod
    def create(
        cls,
        model: FrameEncoder,
        window_seconds: float | None = None,
        hop_seconds: float | None = None,
        batch_size: int | None = None,
    ) -> "FrameScorer":
        """Use the frame head unless there is none, which is logged, or windows are asked for."""
        config, asked = model.config, window_seconds is not None or hop_seconds is not None
        if config.frame_head and not asked:
            return cls(model, None, batch_size)
        if window_seconds is None:
            window_seconds = min(WINDOW_SECONDS, config.front_end.clip_seconds)
        hop_seconds = window_seconds / 2 if hop_seconds is None else hop_seconds
        if not asked:
            log.warning(
                f"this model has no frame head, so it answers by sliding windows of "
                f"{window_seconds:g} s, which is slower and coarser; --config detect trains one"
            )
        return cls(model, window_samples(config.front_end, window_seconds, hop_seconds), batch_size)

    @property
    def method(self) -> dict[str, Any]:
        """Describe how frames are scored, for a command's result."""
        if not self.windows:
            return {"method": "frame head"}
        window, hop = (one / self.model.config.front_end.sample_rate for one in self.windows)
        return {"method": "sliding windows", "window_seconds": window, "hop_seconds": hop}

    def edges(self, recording: Recording) -> np.ndarray:
        return frame_edges(recording.length / self.model.config.front_end.sample_rate)

    def phrases(self, phrases: str | Iterable[str], prompt: str | Sequence[str] = ()) -> Tensor:
        """Embed phrases as `columns`."""
        listed = strings(phrases, "phrase")
        embedded = embed_labels(self.model, listed, prompt)
        return self.columns(torch.stack([embedded[phrase] for phrase in listed]))

    def columns(self, texts: Tensor) -> Tensor:
        """Turn embeddings (phrases, dim) into (width of a row, phrases), on the CPU."""
        if self.windows:
            texts = self.model.text_for_scoring(texts.to(self.model.device).float())
        return F.pad(texts.float().cpu(), (0, 1), value=1).T

    def rows(
        self, recordings: Iterable[tuple[Key, Recording]], progress: bool | None = False
    ) -> Iterator[tuple[Key, Iterator[Tensor]]]:
        """Yield each recording's key, and its rows in pieces (frames, width), on the CPU.

        Only a batch is held at a time, so read a recording's pieces before the next recording.
        """
        cut, join = (self._windows, _between) if self.windows else (self._clips, _kept)
        clips = (
            (((number, key), part), clip)
            for number, (key, recording) in enumerate(recordings)
            for part, clip in cut(recording, progress)
        )
        encode = self._encode_windows if self.windows else self._encode_clips
        encoded = encode_in_batches(self.model, encode, clips, self.batch_size)
        flat = ((which, part, rows) for (which, part), rows in encoded)
        for (_, key), some in groupby(flat, key=itemgetter(0)):
            yield key, join((part, rows) for _, part, rows in some)

    def scores(
        self,
        recordings: Iterable[tuple[Key, Recording]],
        columns: Tensor,
        progress: bool | None = False,
    ) -> Iterator[tuple[Key, np.ndarray, np.ndarray]]:
        """Yield each recording's key, its frames' edges, and its scores (frames, phrases)."""
        keyed = (((key, self.edges(one)), one) for key, one in recordings)
        for (key, edges), pieces in self.rows(keyed, progress):
            logits = np.concatenate([rows.numpy() @ columns.numpy() for rows in pieces])
            yield key, edges, torch.from_numpy(logits).sigmoid().numpy()

    def _clips(self, recording: Recording, progress: bool | None) -> Iterator[tuple[Any, Clip]]:
        """Cover a recording with clips, each with the slice of its frames that counts."""
        framing, frames = self.model.config.front_end, len(self.edges(recording)) - 1
        size = frames_in_a_clip(framing)
        last = max(frames - size, 0)
        firsts = [*range(0, last, size - 2 * math.floor(MARGIN * size)), last]
        bounds = [0, *((a + size + b) // 2 for a, b in pairwise(firsts))]
        bounds.append(frames)
        starts = [first * framing.sample_rate // FRAMES_PER_SECOND for first in firsts]
        spans = recording.spans((at, at + framing.clip_samples) for at in starts)
        for number, first in enumerate(bar(firsts, "clip", progress)):
            part = slice(bounds[number] - first, bounds[number + 1] - first)
            yield part, filled(next(spans), framing)

    def _windows(self, recording: Recording, progress: bool | None) -> Iterator[tuple[Any, Clip]]:
        """Slide a window along a recording. Each comes with the frames up to its centre.

        They are given as its share in each of them; the window before it has the rest.
        """
        assert self.windows
        (window, hop), framing = self.windows, self.model.config.front_end
        starts = window_starts(recording.length, window, hop)
        centres = [(at + min(at + window, recording.length)) / 2 for at in starts]
        times = frame_centres(self.edges(recording)) * framing.sample_rate
        places = np.interp(times, centres, range(len(centres)))
        parts = np.split(places, np.searchsorted(places, range(len(centres) - 1), "right"))
        spans = recording.spans((at, at + window) for at in bar(starts, "clip", progress))
        for number, (span, part) in enumerate(zip(spans, parts, strict=True)):
            yield torch.from_numpy(part - number + 1).float(), filled(span, framing)

    def _encode_clips(self, audio: Tensor, lengths: Tensor, _: Tensor | None) -> Tensor:
        embeddings, biases, scale = self.model.encode_frames(audio, lengths)
        return torch.cat([scale * embeddings, biases], 2).cpu()

    def _encode_windows(self, audio: Tensor, lengths: Tensor, views: Tensor | None) -> Tensor:
        model = self.model
        embeddings = model.audio_for_scoring(model.encode_clips(audio, lengths, views))
        rows = (model.logit_scale_a.exp() * embeddings).cpu()
        logits = rows.double() @ self._rivals[:-1].double()
        return torch.cat([rows, math.log(len(RIVALS)) - logits.logsumexp(1, True).float()], 1)

    @cached_property
    def _rivals(self) -> Tensor:
        return self.phrases(RIVALS, DEFAULT_PROMPT)


def _scored(
    scorer: FrameScorer,
    audio: Audio,
    phrases: str | Iterable[str],
    prompt: str | Sequence[str],
    sample_rate: float | None,
    progress: bool | None,
) -> tuple[np.ndarray, np.ndarray]:
    if not (phrases := strings(phrases, "phrase")):
        raise InputError("there are no phrases to listen for")
    with inferring(scorer.model, gradients=False):
        columns = scorer.phrases(phrases, prompt)
        recording = open_audio(audio, sample_rate, scorer.model.config.front_end)
        ((_, edges, scores),) = scorer.scores([(None, recording)], columns, progress)
    return edges, scores


def _kept(clips: Iterable[tuple[slice, Tensor]]) -> Iterator[Tensor]:
    return (rows[part] for part, rows in clips)


def _between(windows: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
    """Interpolate the frames that lie between each window's centre and the one before it."""
    before = None
    for shares, row in windows:
        yield torch.lerp(row if before is None else before, row, shares[:, None])
        before = row
