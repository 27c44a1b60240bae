"""How HTS-AT and PANN begin: batch norm over the mel bands, 1-D fusion, then SpecAugment."""

import torch
from torch import Tensor, nn

from open_clap.audio.specaugment import blank_stripes
from open_clap.audio.views import CROPS
from open_clap.config import ModelConfig
from open_clap.towers.base import AudioInput
from open_clap.towers.fusion import Fusion, MaskedBatchNorm


class MelInput(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        mels = config.front_end.mels
        self.channels = 1 + CROPS if config.fusion == "channel_map" else 1
        """How many of the views the tower's first convolution takes."""
        self.norm = nn.BatchNorm1d(mels)
        self.fusion = None
        if config.fusion.endswith("1d"):
            layers = [nn.Conv1d(mels, mels, 5, stride=CROPS, padding=2), MaskedBatchNorm(mels)]
            self.fusion = Fusion(config.fusion, mels, layers, time_axis=2)

    def forward(self, audio: AudioInput) -> Tensor:
        """Return (batch, views, frames, mels): four views if any are still needed, else one."""
        x = audio.features if audio.features.ndim == 4 else audio.features[:, None]
        if audio.longer is None:
            x = x[:, : self.channels]
        with torch.autocast(x.device.type, enabled=False):
            x = self.norm(x.flatten(0, 1).transpose(1, 2)).unflatten(0, (-1, x.shape[1]))
        if self.fusion and audio.longer is not None:
            x = self.fusion(x[:, 0], x[:, 1:], audio.longer)[:, None].float()
        return blank_stripes(x.transpose(2, 3), audio.stripes)
