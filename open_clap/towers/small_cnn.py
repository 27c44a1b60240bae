"""A convolutional audio tower that is small enough for a phone."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.audio.logmel import LogMel
from open_clap.audio.specaugment import blank_stripes
from open_clap.config import ModelConfig
from open_clap.errors import InputError
from open_clap.towers.base import AudioInput, AudioTower, TowerOutput, without_padding
from open_clap.towers.spectrogram_transformer import CENTRE_DB, SPREAD_DB

STAGES, GROUPS = 3, 4
SHRINKING = 2 ** (STAGES + 1)


class SmallCNN(AudioTower):
    """A stem and three residual stages, each of which halves the frames and the mels.

    The last has `audio_width` channels. With group norms and no dropout, a clip's gradient is the
    same in any batch and on any number of ranks.
    """

    fixed_length = True
    graphable = True
    reads_lengths = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(LogMel(framing := config.front_end))
        if config.audio_width % (least := GROUPS << STAGES):
            raise InputError(f"small-cnn needs an --audio-width that is a multiple of {least}")
        widths = [config.audio_width >> halvings for halvings in range(STAGES, -1, -1)]
        self.dim = 2 * config.audio_width
        self.step_seconds = SHRINKING * framing.hop_samples / framing.sample_rate
        self.stem = _normed_convolution(1, widths[0], stride=2)
        self.layers = nn.ModuleList(_Stage(*pair) for pair in pairwise(widths))
        self.head = nn.Linear(widths[-1] * -(-framing.mels // SHRINKING), self.dim)
        self.norm = nn.LayerNorm(self.dim)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def forward(self, audio: AudioInput) -> TowerOutput:
        """Encode full-length clips. The tokens are the last stage's steps in time."""
        x = blank_stripes((audio.features - CENTRE_DB) / SPREAD_DB, audio.stripes)
        x = F.relu(self.stem(x[:, None])).contiguous(memory_format=torch.channels_last)
        for layer in self.layers:
            x = layer(x)
        tokens = self.norm(self.head(x.permute(0, 2, 3, 1).flatten(2)).float())
        return without_padding(tokens, tokens.mean(1) + tokens.amax(1))


class _Stage(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.shrink = _normed_convolution(channels, width, stride=2)
        self.branch = _normed_convolution(width, width, stride=1)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.shrink(x))
        return F.relu(x + self.branch(x))


def _normed_convolution(channels: int, width: int, stride: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels, width, 3, stride, 1), nn.GroupNorm(GROUPS, width))
