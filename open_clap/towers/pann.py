"""PANN: the convolutional networks CNN6, CNN10 and CNN14 (Kong et al., 2020)."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.audio.fit import CROPS
from open_clap.audio.logmel import LogMel
from open_clap.config import ModelConfig
from open_clap.errors import InputError
from open_clap.towers.base import AudioInput, AudioTower, TowerOutput, unpadded, without_padding
from open_clap.towers.fusion import Fusion, MaskedBatchNorm, MelInput

WIDTH = 64
POOLED_BLOCKS = 5
BLOCK_DROPOUT, HEAD_DROPOUT = 0.2, 0.5


class PANN(AudioTower):
    fixed_length = True
    graphable = True
    can_fuse = True
    reads_lengths = False

    def __init__(self, config: ModelConfig, depth: int, kernels: tuple[int, ...]) -> None:
        """There are `depth` blocks, each with a convolution of each size in `kernels`."""
        super().__init__(LogMel(config.front_end))
        smallest = 2 ** min(depth, POOLED_BLOCKS)
        if min(config.front_end.mels, config.front_end.clip_frames) < smallest:
            raise InputError(
                f"{config.amodel} needs at least {smallest} --mels, and as many frames in a clip"
            )
        self.input = MelInput(config)
        widths = [self.input.channels, *(WIDTH * 2**block for block in range(depth))]
        self.dim = widths[-1]
        self.step_seconds = smallest * config.front_end.hop_samples / config.front_end.sample_rate
        self.layers = nn.ModuleList(
            _block(*sizes, kernels, pool=block < POOLED_BLOCKS)
            for block, sizes in enumerate(pairwise(widths))
        )
        self.head = nn.Linear(self.dim, self.dim)
        nn.init.xavier_uniform_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.fusion = None
        if config.fusion.endswith("2d"):
            shrink = nn.Conv2d(1, WIDTH, 5, stride=(2 * CROPS, 2), padding=2)
            layers = [shrink, MaskedBatchNorm(WIDTH), nn.ReLU()]
            self.fusion = Fusion(config.fusion, WIDTH, layers, time_axis=2)
            if config.front_end.mels % 2:
                raise InputError(f"--fusion-type {config.fusion} needs an even number of --mels")

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def forward(self, audio: AudioInput) -> TowerOutput:
        """Encode full-length clips. The tokens are the last block's steps in time."""
        views = self.input(audio)
        x = self.layers[0](views[:, : self.input.channels])
        if self.fusion and audio.longer is not None:
            x = self.fusion(x, views[:, 1:, None], audio.longer)
        for layer in self.layers[1:]:
            x = layer(F.dropout(x, BLOCK_DROPOUT, self.training))
        tokens = F.dropout(x, BLOCK_DROPOUT, self.training).mean(3).transpose(1, 2)
        pooled = F.dropout(tokens.amax(1) + tokens.mean(1), HEAD_DROPOUT, self.training)
        pooled = F.dropout(self.head(pooled).relu(), HEAD_DROPOUT, self.training)
        return without_padding(tokens, pooled)

    def with_steps(self, audio: AudioInput) -> tuple[TowerOutput, Tensor, Tensor]:
        output = self(audio)
        # One step is both its own maximum and its own mean.
        return unpadded(output, self.head(2 * output.tokens).relu())


def _block(channels: int, width: int, kernels: tuple[int, ...], pool: bool) -> nn.Sequential:
    block = nn.Sequential()
    for number, kernel in enumerate(kernels, start=1):
        convolution = nn.Conv2d(channels, width, kernel, padding=kernel // 2, bias=False)
        nn.init.xavier_uniform_(convolution.weight)
        block.add_module(f"conv{number}", convolution)
        block.add_module(f"bn{number}", nn.BatchNorm2d(width))
        block.add_module(f"relu{number}", nn.ReLU(inplace=True))
        channels = width
    if pool:
        block.add_module("pool", nn.AvgPool2d(2))
    return block
