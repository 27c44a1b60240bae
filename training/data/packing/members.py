"""The two files that stand for a clip in a shard."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from open_clap.audio.decode import Waveform, read_audio, resample, stream_audio, stream_channels
from open_clap.audio.encode import encode_losslessly, to_16_bits
from open_clap.audio.excerpt import AUDIO_SUFFIXES, Excerpt
from open_clap.audio.frames import read_header
from open_clap.audio.logmel import LogMel
from open_clap.audio.stored import read_log_mel, whole_log_mel
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError
from training.data.source import LOG_MEL_SUFFIX, Item, Samples

LAION_RATE = 48000


@dataclass(frozen=True, kw_only=True)
class Members:
    form: str
    """`original`, `laion` or `features`."""
    front_end: FrontEndConfig
    prompts: Sequence[str]
    description: dict[str, object] | None
    """How the log-mels, if there are any, are or were made."""

    def of(self, item: Item) -> dict[str, bytes]:
        """The files by suffix. Every clip is decoded, so a bad one raises its `AudioError`."""
        texts = item.annotations
        # LAION-CLAP makes no captions from labels.
        captions = texts.texts(self.prompts) if self.form == "laion" else texts.captions
        fields: dict[str, object] = {"id": item.id, "text": captions, "tag": texts.labels}
        suffix, content = self._audio(item)
        if suffix == LOG_MEL_SUFFIX and self.description:
            fields["front_end"] = self.description
        return {suffix: content, ".json": json.dumps(fields).encode()}

    def _audio(self, item: Item) -> tuple[str, bytes]:
        audio = item.audio
        if self.form == "laion":
            return encode_losslessly(to_16_bits(_mono(audio, LAION_RATE))[:, None], LAION_RATE)
        if self.form == "features":
            waveform = torch.from_numpy(_mono(audio, self.front_end.sample_rate))
            return _array(whole_log_mel(waveform, self._log_mel).numpy())
        if isinstance(audio, Samples):
            return encode_losslessly(audio.waveform[:, None], audio.rate)
        if item.suffix == LOG_MEL_SUFFIX:
            log_mel = read_log_mel(audio, None if audio.is_whole else self.front_end)
            return (item.suffix, audio.content()) if audio.is_whole else _array(log_mel.numpy())
        for _ in stream_audio(audio, read_header(audio).rate or LAION_RATE):
            pass
        if audio.is_whole and item.suffix in AUDIO_SUFFIXES:
            return item.suffix, audio.content()
        chunks = list(stream_channels(audio))
        if len({(rate, chunk.shape[1]) for rate, chunk in chunks}) > 1:
            raise AudioError(f"{audio.name}: changes its rate or channels part-way")
        return encode_losslessly(np.concatenate([chunk for _, chunk in chunks]), chunks[0][0])

    @cached_property
    def _log_mel(self) -> LogMel:
        return LogMel(self.front_end)


def _mono(audio: Excerpt | Samples, rate: int) -> Waveform:
    return resample(*audio, rate) if isinstance(audio, Samples) else read_audio(audio, rate)


def _array(log_mel: np.ndarray) -> tuple[str, bytes]:
    np.save(file := io.BytesIO(), log_mel)
    return LOG_MEL_SUFFIX, file.getvalue()
