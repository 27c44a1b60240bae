"""A from-scratch audio tower for clips of any length, with no dropout or batch norm."""

from torch import nn
from torch.nn import functional as F

from open_clap.audio.logmel import LogMel
from open_clap.audio.specaugment import blank_stripes
from open_clap.config import ModelConfig
from open_clap.towers.base import AudioInput, AudioTower, TowerOutput, length_mask, mean_and_peak
from open_clap.towers.transformer import Transformer

# A fixed scaling, since batch statistics would tie a clip's embedding to its batch.
CENTRE_DB = -30.0
SPREAD_DB = 20.0


class SpectrogramTransformer(AudioTower):
    """Two convolutions turn every four frames into a token, and a transformer follows."""

    graphable = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(LogMel(config.front_end))
        self.framing = config.front_end
        self.dim = config.audio_width
        self.step_seconds = 4 * self.framing.hop_samples / self.framing.sample_rate
        self.stem = nn.ModuleList(
            nn.Conv1d(channels, self.dim, kernel_size=5, stride=2, padding=2)
            for channels in (config.front_end.mels, self.dim)
        )
        self.stem_norm = nn.LayerNorm(self.dim)
        self.transformer = Transformer(self.dim, config.audio_depth, config.audio_heads)

    def blocks(self) -> list[nn.Module]:
        return list(self.transformer.blocks)

    def forward(self, audio: AudioInput) -> TowerOutput:
        x = blank_stripes((audio.features - CENTRE_DB) / SPREAD_DB, audio.stripes).transpose(1, 2)
        mask = length_mask(self.framing.frames(audio.lengths), x.shape[2])
        for convolution in self.stem:
            # Zeroed, a batch's padding looks just like the convolution's own.
            x = F.gelu(convolution(x * mask[:, None]))
            mask = mask[:, ::2].contiguous()
        tokens = self.transformer(self.stem_norm(x.transpose(1, 2).float()), mask)
        return TowerOutput(tokens, mask, mean_and_peak(tokens, mask))
