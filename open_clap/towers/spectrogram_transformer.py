"""Plain transformers on the spectrogram, for clips of any length."""

from math import ceil

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.audio.logmel import LogMel
from open_clap.audio.specaugment import blank_stripes
from open_clap.config import ModelConfig
from open_clap.errors import InputError
from open_clap.towers.base import AudioInput, AudioTower, TowerOutput, length_mask, mean_and_peak
from open_clap.towers.packing import lay_out, pack, unpack
from open_clap.towers.transformer import Block, Transformer, rotation

# ---- A from-scratch audio tower for clips of any length, with no dropout or batch norm.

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


# ---- A plain transformer on slices of the spectrogram, for clips of any length.


class PatchTransformer(AudioTower):
    """Makes a token of every `patch_frames` frames, with all their mels. Positions are rotary.

    A token depends on its own frames alone. So training can leave out any of them (Li et al.,
    2023), and pack the others end to end. There is no dropout or batch norm.
    """

    graphable = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(LogMel(config.front_end))
        self.framing, self.dim, heads = config.front_end, config.audio_width, config.audio_heads
        self.head_dim, self.patch_frames = self.dim // heads, config.patch_frames
        if self.head_dim % 2:
            raise InputError("rotary positions need an even --audio-width / --audio-heads")
        self.step_seconds = self.patch_frames * self.framing.hop_samples / self.framing.sample_rate
        self.embed = nn.Sequential(
            nn.Linear(self.patch_frames * self.framing.mels, self.dim), nn.LayerNorm(self.dim)
        )
        self.layers = nn.ModuleList(Block(self.dim, heads) for _ in range(config.audio_depth))
        self.norm = nn.LayerNorm(self.dim)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def methods_to_compile(self) -> list[tuple[nn.Module, str]]:
        return [(self.front_end, "forward"), *super().methods_to_compile()]

    def kept_features(self, waveform: Tensor, lengths: Tensor, kept: Tensor) -> Tensor:
        """Compute the log-mels of the kept patches alone, and leave the other frames at 0."""
        size, frames = self.patch_frames, waveform.shape[1] // self.framing.hop_samples + 1
        assert size
        if not self.takes_log_mels or kept.shape[1] * size >= self.framing.clip_frames:
            return self.features(waveform, lengths)
        firsts = size * kept[:, : ceil(frames / size), None]
        chosen = (firsts + torch.arange(size, device=kept.device)).flatten(1).clamp(0, frames - 1)
        log_mels = self.front_end(waveform, chosen)
        everywhere = log_mels.new_zeros(len(kept), frames, self.framing.mels)
        return everywhere.scatter_(1, chosen[..., None].expand_as(log_mels), log_mels)

    def forward(self, audio: AudioInput) -> TowerOutput:
        """Return a token for each patch. One that was left out is masked, like padding."""
        patches, mask = self._patches(audio)
        if audio.kept is None:
            positions = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
            tokens = self._encode(patches, positions, mask, self._layout_for_inference(mask))
            return TowerOutput(tokens, mask, mean_and_peak(tokens, mask))
        positions, is_kept = audio.kept.clamp(min=0), audio.kept >= 0
        chosen = patches.take_along_dim(positions[..., None], 1)
        tokens = self._encode(chosen, positions, is_kept, audio.layout)
        # Padding goes to one extra place before the first, which is cut off.
        places, size = audio.kept + 1, (len(mask), 1 + mask.shape[1])
        everywhere = tokens.new_zeros(*size, self.dim)
        everywhere = everywhere.scatter(1, places[..., None].expand_as(tokens), tokens)
        mask = mask.new_zeros(size).scatter(1, places, is_kept)
        return TowerOutput(everywhere[:, 1:], mask[:, 1:], mean_and_peak(tokens, is_kept))

    def _patches(self, audio: AudioInput) -> tuple[Tensor, Tensor]:
        """Cut log-mels into (batch, patches, patch_frames * mels), and mask (batch, patches)."""
        x, size = (audio.features - CENTRE_DB) / SPREAD_DB, self.patch_frames
        assert size
        mask = length_mask(self.framing.frames(audio.lengths), x.shape[1])
        x = F.pad(blank_stripes(x, audio.stripes) * mask[..., None], (0, 0, 0, -x.shape[1] % size))
        return x.unflatten(1, (-1, size)).flatten(2), mask[:, ::size].contiguous()

    def _encode(self, x: Tensor, positions: Tensor, mask: Tensor, layout: Tensor | None) -> Tensor:
        """Run the layers on patches (batch, tokens, values), packed if there is a layout."""
        visible = mask[:, None, None]
        if layout is not None:
            x, visible = pack(x, layout)
            positions = pack(positions[..., None], layout)[0][..., 0]
        bias, turns = torch.where(visible, 0.0, -torch.inf), rotation(positions, self.head_dim)
        x = self.embed(x).float()
        for layer in self.layers:
            x = layer(x, bias, turns)
        return self.norm(x) if layout is None else unpack(self.norm(x), layout, *mask.shape)

    def _layout_for_inference(self, mask: Tensor) -> Tensor | None:
        """Pack the clips, unless reading their lengths would wait for a GPU or spoil an export."""
        if self.training or not mask.is_cpu or torch.compiler.is_compiling():
            return None
        return lay_out(mask.sum(1).tolist(), mask.shape[1])
