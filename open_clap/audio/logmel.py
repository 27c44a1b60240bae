"""The log-mel front end, for training and inference alike."""

import torch
from torch import Tensor, nn

from open_clap.audio.mel_filters import mel_filters
from open_clap.config import FrontEndConfig

SILENCE_DB = -100.0
MIN_POWER = 10 ** (SILENCE_DB / 10)


class LogMel(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, config: FrontEndConfig) -> None:
        super().__init__()
        self.config = config
        # No filter reads the bins above fmax. Tensor cores want a multiple of 8.
        bins = int(config.fmax * config.fft_samples / config.sample_rate) + 2
        bins += -bins % 8
        self.register_buffer("filters", mel_filters(config)[:bins].clone(), persistent=False)
        self.register_buffer("window", torch.hann_window(config.fft_samples), persistent=False)

    def forward(self, waveform: Tensor, chosen: Tensor | None = None) -> Tensor:
        """Compute spectrograms, in float32 even under autocast: powers span 15 decades.

        Args:
            waveform: (batch, samples).
            chosen: (batch, count), the numbers of the only frames to compute and return.

        Returns:
            (batch, samples // hop_samples + 1, mels), in dB, at least -100.
        """
        fft = self.config.fft_samples
        centred = nn.functional.pad(waveform.float(), (fft // 2, fft - fft // 2), "reflect")
        if chosen is None:
            return self.of_padded(centred)
        clips = torch.arange(len(chosen), device=chosen.device)[:, None]
        return self._of_frames(self._frames(centred)[clips, chosen])

    def of_padded(self, waveform: Tensor) -> Tensor:
        """Turn (..., samples) into (..., frames, mels), with frames that are not centred."""
        return self._of_frames(self._frames(waveform))

    def _frames(self, waveform: Tensor) -> Tensor:
        return waveform.unfold(-1, self.config.fft_samples, self.config.hop_samples)

    def _of_frames(self, frames: Tensor) -> Tensor:
        with torch.autocast(frames.device.type, enabled=False):
            spectrum = torch.view_as_real(torch.fft.rfft(frames * self.window))
            squares = spectrum[..., : len(self.filters), :].square()
            power = squares[..., 0] + squares[..., 1]
            return 10 * (power @ self.filters).clamp(min=MIN_POWER).log10()
