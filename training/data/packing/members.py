"""The two files that stand for a clip in a shard."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np
import torch

from open_clap.audio.decode import Waveform, resample, stream_audio, stream_channels
from open_clap.audio.encode import encode_chunks, fits_flac, to_16_bits
from open_clap.audio.excerpt import Excerpt
from open_clap.audio.frames import read_header
from open_clap.audio.logmel import LogMel
from open_clap.audio.stored import log_mel_of_chunks, read_log_mel
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError
from training.data.scratch import local_scratch
from training.data.source import LOG_MEL_SUFFIX, Item, Samples
from training.data.sources.locations import CLIP_SUFFIXES
from training.data.sources.sidecars import EVENT_KEYS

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
            chunks = (to_16_bits(chunk)[:, None] for chunk in _mono(audio, LAION_RATE))
            return encode_chunks(chunks, LAION_RATE, file, as_flac=True)
        if self.form == "features":
            tensors = map(torch.from_numpy, _mono(audio, self.front_end.sample_rate))
            np.save(file, log_mel_of_chunks(tensors, self._log_mel).numpy())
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


def _mono(audio: Excerpt | Samples, rate: int) -> Iterable[Waveform]:
    return [resample(*audio, rate)] if isinstance(audio, Samples) else stream_audio(audio, rate)
