"""Keep a small data set's decoded clips, so that later epochs skip the decoder."""

import torch
from torch import Tensor

from open_clap.audio.excerpt import Excerpt
from open_clap.audio.frames import CROPS_WORTH_SEEKING, read_header
from open_clap.audio.recording import Recording
from open_clap.config import FrontEndConfig

# Of a larger set, a loader process would hardly meet the same clip twice.
MAX_CLIPS = 5000
MAX_BYTES = 256 << 20


class Decoded:
    """Each loader process has its own. It holds only clips that would be decoded whole anyway."""

    def __init__(self) -> None:
        self._waveforms: dict[Excerpt, Tensor | None] = {}
        self._bytes = 0

    def get(self, excerpt: Excerpt, config: FrontEndConfig) -> Recording | None:
        is_new = not isinstance(excerpt.file, bytes) and excerpt not in self._waveforms
        if is_new and self._bytes < MAX_BYTES:
            seconds, waveform = read_header(excerpt).seconds, None
            if seconds and seconds <= CROPS_WORTH_SEEKING * config.clip_seconds:
                waveform = torch.cat(list(Recording.open(excerpt, config.sample_rate).chunks()))
                self._bytes += waveform.nbytes
            self._waveforms[excerpt] = waveform
        found = self._waveforms.get(excerpt)
        return None if found is None else Recording.in_memory(found)
