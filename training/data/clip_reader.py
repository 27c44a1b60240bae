"""From stored clips to the audio of a batch, for training and evaluation alike."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.decode import DECODER_VERSION, resample, warn_if_unheard
from open_clap.audio.excerpt import Excerpt
from open_clap.audio.fit import CENTRES, CROPS, Clip, Empty, fit_clip, stack_clips, view_samples
from open_clap.audio.frames import Crop, read_header
from open_clap.audio.logmel import LogMel
from open_clap.audio.recording import Recording
from open_clap.audio.stored import (
    fit_log_mel,
    log_mel_of_chunks,
    log_mel_seconds,
    pad_with_silence,
    read_log_mel,
    require_same_front_end,
    stack_log_mels,
)
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError, InputError
from open_clap.model import CLAP
from open_clap.outputs import clip_key
from training.data.audio_cache import (
    AudioCache,
    Decoded,
    decode_short_flac,
    decode_whole,
    longest_uncropped,
)
from training.data.source import LOG_MEL_SUFFIX, Item, Samples, Source
from training.data.workers import Deadline

# ---- Mixup: two clips heard at once (Zhang et al., 2018).

DB_PER_LOG_POWER = 10 / math.log(10)


def mix_waveforms(one: Tensor, other: Tensor, weight: float) -> Tensor:
    """Mix `weight` of one (samples,) with the rest of the other, as long as the longer lasts."""
    longest = max(len(one), len(other))
    one, other = (F.pad(waveform, (0, longest - len(waveform))) for waveform in (one, other))
    return torch.lerp(other, one, weight)


def mix_log_mels(one: Tensor, other: Tensor, weight: float) -> Tensor:
    """The log-mels (..., frames, mels) that `mix_waveforms` would give, if the two are unrelated.

    The powers of unrelated sounds add up, each times the square of its weight.
    """
    longest = max(one.shape[-2], other.shape[-2])
    gains = 2 * torch.tensor([weight, 1 - weight]).log()
    first, second = (pad_with_silence(x.float(), longest) / DB_PER_LOG_POWER for x in (one, other))
    return DB_PER_LOG_POWER * torch.logaddexp(first + gains[0], second + gains[1])


# ---- From stored clips to the audio of a batch, for training and evaluation alike.


@dataclass(frozen=True)
class ClipReader:
    front_end: FrontEndConfig
    deadline: Deadline
    as_log_mels: bool = False
    """If some clips of a batch are stored as log-mels, the others are turned into them."""
    cache: AudioCache | None = None
    keeps_16_bits: bool = False
    """Whether samples that 16 bits hold exactly stay in them, which halves their traffic."""
    adds_keys: bool = False
    """Whether `stack` also hashes each clip, for the store of towers' outputs."""

    @classmethod
    def create(cls, model: CLAP, sources: Sequence[Source], timeout: float) -> Self:
        """Check that the model can hear what the sources hold."""
        front_end = model.config.front_end
        stored = [source for source in sources if source.has_log_mels]
        if stored and not model.audio_tower.takes_log_mels:
            raise InputError(
                f"{stored[0].name} holds log-mels, but {model.config.amodel} needs the audio"
            )
        for source in stored:
            for description in source.front_ends:
                require_same_front_end(description, front_end, source.name)
        return cls(front_end, Deadline(timeout), bool(stored))

    @property
    def row_bytes(self) -> int:
        """The most that one clip takes in what `stack` returns."""
        config, fusion = self.front_end, self.front_end.data_truncating == "fusion"
        if self.as_log_mels:
            return 4 * config.clip_frames * config.mels * (1 + CROPS * fusion)
        return 4 * (config.clip_samples + view_samples(config) * fusion)

    @cached_property
    def unfilled(self) -> Self:
        """A reader of plain waveforms: one crop of a long clip, and a short one as it is."""
        plain = replace(self.front_end, data_filling="pad", data_truncating="rand_trunc")
        return replace(self, front_end=plain, as_log_mels=False)

    @cached_property
    def uncached(self) -> Self:
        """A reader for stretches that are cut at random, and so never come again."""
        return replace(self, cache=None)

    def seconds(self, item: Item) -> float:
        """Return a clip's length. A file whose header does not say is decoded to find out."""
        audio, rate = item.audio, self.front_end.sample_rate
        if isinstance(audio, Samples):
            return len(audio.waveform) / audio.rate
        in_time = partial(self.deadline.run, name=audio.name)
        if item.suffix == LOG_MEL_SUFFIX:
            return in_time(partial(log_mel_seconds, audio, self.front_end))
        stated = in_time(partial(read_header, audio)).seconds
        return stated or in_time(partial(Recording.open, audio, rate)).length / rate

    def read(self, item: Item, places: Sequence[float] = CENTRES) -> Clip:
        """Fit a clip to the model, or raise an `AudioError` that names it. See `fit_clip`."""
        if isinstance(item.audio, Samples):
            warn_if_unheard(*item.audio, self.front_end.fmax, item.id)
            waveform = resample(*item.audio, self.front_end.sample_rate)
            return self._fit(Recording.in_memory(waveform), places)
        if item.suffix == LOG_MEL_SUFFIX:
            place = None if self.front_end.data_truncating == "fusion" else places[0]
            read = partial(read_log_mel, item.audio, self.front_end, place)
            return fit_log_mel(self.deadline.run(read, item.audio.name), self.front_end, places)
        decoded = self._decoded(item.audio)
        if decoded and (recording := decoded.recording(item.audio, self.front_end, places[0])):
            return self._fit(recording, places)
        return self.deadline.run(partial(self._decode, item.audio, places), item.audio.name)

    def mix(
        self,
        one: tuple[Item, Clip],
        other: tuple[Item, Clip],
        weight: float,
        places: Sequence[float],
        effect: Callable[[Tensor], Tensor] | None = None,
    ) -> Clip:
        """Mix `weight` of one clip that was read with the rest of another, then apply `effect`."""
        if self.as_log_mels:
            length = max(one[1].length, other[1].length)
            return Clip(mix_log_mels(one[1].audio, other[1].audio, weight), length)
        # The views of two recordings do not line up, so they are cut anew from the mixture.
        mixed = mix_waveforms(self._whole(*one), self._whole(*other), weight)
        mixed = effect(mixed) if effect else mixed
        return fit_clip(Recording.in_memory(mixed), self.front_end, places)

    def changed(
        self, item: Item, clip: Clip, places: Sequence[float], effect: Callable[[Tensor], Tensor]
    ) -> Clip:
        """Apply an effect to the samples that a clip stands for, and fit them again."""
        return fit_clip(
            Recording.in_memory(effect(self._whole(item, clip))), self.front_end, places
        )

    def remembered(self, key: bytes, make: Callable[[], Samples]) -> Samples:
        """Get made-up audio at the model's rate, from the cache if that has it under `key`."""
        cache, rate = self.cache, self.front_end.sample_rate
        entry = cache and cache.entry(Excerpt(file=key, name=""), rate)
        if not (decoded := cache and entry and cache.read(entry)):
            decoded = Decoded(resample(*make(), rate), rate)
            if cache and entry and not cache.is_full:
                cache.write(entry, decoded)
        return Samples(decoded.samples, rate)

    def stack(self, clips: Sequence[Clip], empty: Empty = torch.empty) -> dict[str, Any]:
        """The fields of a `Batch` that hold its audio."""
        fields: dict[str, Any] = {"keys": tuple(map(clip_key, clips))} if self.adds_keys else {}
        if self.as_log_mels and clips:
            return fields | dict(
                zip(("audio", "lengths"), stack_log_mels(clips, empty), strict=True)
            )
        fields |= zip(("audio", "lengths", "views"), stack_clips(clips, empty), strict=True)
        return {**fields, "has_views": tuple(clip.views is not None for clip in clips)}

    def _whole(self, item: Item, clip: Clip) -> Tensor:
        """All the samples that a clip stands for."""
        if clip.views is None:
            return clip.in_floats().audio
        audio, rate = item.audio, self.front_end.sample_rate
        if isinstance(audio, Samples):
            return torch.from_numpy(resample(*audio, rate))
        return self.deadline.run(
            lambda: torch.cat(list(Recording.open(audio, rate).chunks())), audio.name
        )

    def _decoded(self, excerpt: Excerpt) -> Decoded | None:
        """The whole clip, if it is in the cache, is to go there, or is quick to decode."""
        config, cache = self.front_end, self.cache
        # Only the user's files are read under the deadline: a slow cache must not lose a clip.
        in_time = partial(self.deadline.run, name=excerpt.name)
        form = DECODER_VERSION, config.sample_rate, longest_uncropped(config)
        entry = cache and in_time(partial(cache.entry, excerpt, form))
        if cache and entry and (kept := cache.read(entry)):
            return kept
        decoded = in_time(partial(decode_short_flac, excerpt, config))
        if cache and entry and not cache.is_full:
            decoded = decoded or in_time(partial(decode_whole, excerpt, config))
            if decoded:
                cache.write(entry, decoded)
        return decoded

    def _decode(self, excerpt: Excerpt, places: Sequence[float]) -> Clip:
        config = self.front_end
        open_file = partial(Recording.open, excerpt, config.sample_rate, fmax=config.fmax)
        if config.data_truncating != "fusion":
            crop = Crop(config.clip_seconds, places[0])
            # In a file that was cut off, the crop can lie beyond what is left.
            with suppress(AudioError):
                return self._fit(open_file(crop), places)
        return self._fit(open_file(), places)

    def _fit(self, recording: Recording, places: Sequence[float]) -> Clip:
        if not self.as_log_mels:
            clip = fit_clip(recording, self.front_end, places)
            return clip if self.keeps_16_bits else clip.in_floats()
        chunks = (Clip(chunk, len(chunk)).in_floats().audio for chunk in recording.chunks())
        return fit_log_mel(log_mel_of_chunks(chunks, self._log_mel), self.front_end, places)

    @cached_property
    def _log_mel(self) -> LogMel:
        return LogMel(self.front_end)
