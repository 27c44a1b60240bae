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

STAGES = 3
SHRINKING = 2 ** (STAGES + 1)
# Digital silence would otherwise be the largest thing in a spectrogram.
FLOOR_DB = -70.0


class SmallCNN(AudioTower):
    """A stem and three residual stages, each of which halves the frames and the mels.

    The last has `audio_width` channels. With no batch norm or dropout, a clip's gradient is the
    same in any batch and on any number of ranks.
    """

    fixed_length = True
    graphable = True
    reads_lengths = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(LogMel(framing := config.front_end))
        if config.audio_width < 2**STAGES:
            raise InputError(f"small-cnn needs an --audio-width of at least {2**STAGES}")
        widths = [config.audio_width >> halvings for halvings in range(STAGES, -1, -1)]
        self.dim = 4 * config.audio_width
        self.step_seconds = SHRINKING * framing.hop_samples / framing.sample_rate
        self.stem = nn.Conv2d(1, widths[0], 3, stride=2, padding=1, bias=False)
        nn.init.kaiming_uniform_(self.stem.weight, a=1)
        self.layers = nn.ModuleList(_Stage(*pair) for pair in pairwise(widths))
        self.head = nn.Linear(widths[-1] * -(-framing.mels // SHRINKING), self.dim)
        self.norm = nn.LayerNorm(self.dim)

    def blocks(self) -> list[nn.Module]:
        return [*self.layers, self.head]

    def forward(self, audio: AudioInput) -> TowerOutput:
        """Encode full-length clips. The tokens are the last stage's steps in time."""
        x = (audio.features.clamp(min=FLOOR_DB) - CENTRE_DB) / SPREAD_DB
        x = F.relu(self.stem(blank_stripes(x, audio.stripes)[:, None]))
        x = x.contiguous(memory_format=torch.channels_last)
        for layer in self.layers:
            x = layer(x)
        tokens = self.head(x.permute(0, 2, 3, 1).flatten(2)).float()
        return without_padding(tokens, self.norm(tokens.mean(1) + tokens.amax(1)))


class _Stage(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.shrink, self.branch = _Convolution(channels, width, 2), _Convolution(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.shrink(x))
        return F.relu(x + self.branch(x))


class _Convolution(nn.Module):
    """A 3 x 3 convolution whose filters add up to zero, which does a norm's work of centring.

    They are kept as a matrix, so that Muon takes them.
    """

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.stride, self.weight = stride, nn.Parameter(torch.empty(width, 9 * channels))
        nn.init.kaiming_uniform_(self.weight, a=1)

    def forward(self, x: Tensor) -> Tensor:
        filters = (self.weight - self.weight.mean(1, keepdim=True)).unflatten(1, (3, 3, -1))
        return F.conv2d(x, filters.permute(0, 3, 1, 2), stride=self.stride, padding=1)
