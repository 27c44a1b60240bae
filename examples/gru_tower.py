"""An audio tower of your own: --amodel examples/gru_tower.py:GRUTower."""

from torch import nn

from open_clap.audio.logmel import LogMel
from open_clap.towers.base import AudioTower, TowerOutput, length_mask, masked_mean


class GRUTower(AudioTower):
    dim = 128  # of its outputs

    def __init__(self, config):
        super().__init__(LogMel(config.front_end))
        self.gru = nn.GRU(config.front_end.mels, self.dim, batch_first=True)

    def forward(self, audio):
        log_mels = audio.features[:, ::4]  # (batch, frames, mels) in dB; every fourth frame
        tokens, _ = self.gru(log_mels / 20 + 2)
        frames = self.front_end.config.frames(audio.lengths)
        mask = length_mask((frames + 3) // 4, tokens.shape[1])  # False at padding
        return TowerOutput(tokens, mask, masked_mean(tokens, mask))
