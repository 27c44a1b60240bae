"""From stored clips to the audio of a batch, for training and evaluation alike."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from open_clap.audio.decode import resample
from open_clap.audio.excerpt import Excerpt
from open_clap.audio.fit import CENTRES, Clip, fit_clip, stack_clips
from open_clap.audio.frames import Crop
from open_clap.audio.logmel import LogMel
from open_clap.audio.mixup import mix_log_mels, mix_waveforms
from open_clap.audio.recording import Recording
from open_clap.audio.stored import (
    fit_log_mel,
    read_log_mel,
    require_same_front_end,
    stack_log_mels,
    whole_log_mel,
)
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError, InputError
from open_clap.model import CLAP
from training.data.deadline import Deadline
from training.data.decoded import MAX_CLIPS, Decoded
from training.data.source import LOG_MEL_SUFFIX, Item, Samples, Source


@dataclass(frozen=True)
class ClipReader:
    front_end: FrontEndConfig
    deadline: Deadline
    as_log_mels: bool = False
    """If some clips of a batch are stored as log-mels, the others are turned into them."""
    decoded: Decoded | None = None

    @classmethod
    def create(
        cls, model: CLAP, sources: Sequence[Source], timeout: float, epochs: bool = False
    ) -> Self:
        """Check that the model can hear what the sources hold. With `epochs`, clips will recur."""
        front_end = model.config.front_end
        stored = [source for source in sources if source.has_log_mels]
        if stored and not model.audio_tower.takes_log_mels:
            raise InputError(
                f"{stored[0].name} holds log-mels, but {model.config.amodel} needs the audio"
            )
        for source in stored:
            for description in source.front_ends:
                require_same_front_end(description, front_end, source.name)
        decoded = Decoded() if epochs and sum(map(len, sources)) <= MAX_CLIPS else None
        return cls(front_end, Deadline(timeout), bool(stored), decoded)

    def read(self, item: Item, places: Sequence[float] = CENTRES) -> Clip:
        """Fit a clip to the model, or raise an `AudioError` that names it. See `fit_clip`."""
        if isinstance(item.audio, Samples):
            waveform = resample(*item.audio, self.front_end.sample_rate)
            return self._fit(Recording.in_memory(waveform), places)
        if item.suffix == LOG_MEL_SUFFIX:
            read = partial(read_log_mel, item.audio, self.front_end)
            return fit_log_mel(self.deadline.run(read, item.audio.name), self.front_end, places)
        return self.deadline.run(partial(self._decode, item.audio, places), item.audio.name)

    def mix(
        self,
        one: tuple[Item, Clip],
        other: tuple[Item, Clip],
        weight: float,
        places: Sequence[float],
    ) -> Clip:
        """`weight` of one clip that was read, and the rest of another."""
        if self.as_log_mels:
            length = max(one[1].length, other[1].length)
            return Clip(mix_log_mels(one[1].audio, other[1].audio, weight), length)
        # The views of two recordings do not line up, so they are cut anew from the mixture.
        mixed = mix_waveforms(self._whole(*one), self._whole(*other), weight)
        return fit_clip(Recording.in_memory(mixed), self.front_end, places)

    def stack(self, clips: Sequence[Clip]) -> dict[str, Any]:
        """The fields of a `Batch` that hold its audio."""
        if self.as_log_mels and clips:
            return dict(zip(("audio", "lengths"), stack_log_mels(clips), strict=True))
        fields = dict(zip(("audio", "lengths", "views"), stack_clips(clips), strict=True))
        return {**fields, "has_views": tuple(clip.views is not None for clip in clips)}

    def _whole(self, item: Item, clip: Clip) -> Tensor:
        """All the samples that a clip stands for."""
        if clip.views is None:
            return clip.audio
        audio, rate = item.audio, self.front_end.sample_rate
        if isinstance(audio, Samples):
            return torch.from_numpy(resample(*audio, rate))
        return self.deadline.run(
            lambda: torch.cat(list(Recording.open(audio, rate).chunks())), audio.name
        )

    def _decode(self, excerpt: Excerpt, places: Sequence[float]) -> Clip:
        config = self.front_end
        if self.decoded and (recording := self.decoded.get(excerpt, config)):
            return self._fit(recording, places)
        if config.data_truncating != "fusion":
            crop = Crop(config.clip_seconds, places[0])
            # In a file that was cut off, the crop can lie beyond what is left.
            with suppress(AudioError):
                return self._fit(Recording.open(excerpt, config.sample_rate, crop), places)
        return self._fit(Recording.open(excerpt, config.sample_rate), places)

    def _fit(self, recording: Recording, places: Sequence[float]) -> Clip:
        if not self.as_log_mels:
            return fit_clip(recording, self.front_end, places)
        log_mel = whole_log_mel(torch.cat(list(recording.chunks())), self._log_mel)
        return fit_log_mel(log_mel, self.front_end, places)

    @cached_property
    def _log_mel(self) -> LogMel:
        return LogMel(self.front_end)
