"""How HTS-AT and PANN take their log-mels: the input norm, and feature fusion."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.audio.fit import CROPS
from open_clap.audio.specaugment import blank_stripes
from open_clap.config import ModelConfig
from open_clap.towers.base import AudioInput

# ---- Feature fusion: merge a long clip's crops into its overview (Wu et al., 2023; Dai et al.,
# 2021).
# In training the layers run on every clip, and a mask picks the long ones. So shapes are fixed, and
# every parameter gets a gradient on a rank that has no long clip.

REDUCTION = 4


class MaskedBatchNorm(nn.modules.batchnorm._BatchNorm):
    """Batch norm whose statistics come from some of the rows."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, x: Tensor, rows: Tensor) -> Tensor:  # type: ignore[override]
        """Normalise x (batch, channels, ...) by the rows where `rows` (batch,) is True."""
        if not self.training:
            statistics = self.running_mean, self.running_var
            return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)
        flat = x.float().reshape(*x.shape[:2], -1)
        shares = (rows / rows.sum().clamp(min=1))[:, None]
        mean = (flat.mean(2) * shares).sum(0)
        centred = flat - mean[:, None]
        own = mean, (centred.square().mean(2) * shares).sum(0), rows.sum() * flat.shape[2]
        overall, variance, count = self.pool(*own)
        self._track(overall, variance, count)
        scale = self.weight * (variance + self.eps).rsqrt()
        shift = self.bias + (mean - overall) * scale
        return torch.addcmul(shift[:, None], centred, scale[:, None]).view_as(x).to(x.dtype)

    def pool(self, mean: Tensor, variance: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The statistics to use, given this batch's. Here a subclass can join other batches'."""
        return mean, variance, count

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        unbiased = variance * count / (count - 1).clamp(min=1)
        self.running_mean.lerp_(mean, self.momentum * (count > 0))
        self.running_var.lerp_(unbiased, self.momentum * (count > 1))
        self.num_batches_tracked += count > 0


class MaskedSequential(nn.Sequential):
    def forward(self, x: Tensor, rows: Tensor) -> Tensor:  # type: ignore[override]
        for layer in self:
            x = layer(x, rows) if isinstance(layer, MaskedBatchNorm) else layer(x)
        return x


class Gate(nn.Module):
    """Weights in (0, 1) for each channel and place, from that place and from the mean of all."""

    def __init__(self, channels: int, axes: int) -> None:
        super().__init__()
        convolution, narrow = nn.Conv1d if axes == 1 else nn.Conv2d, channels // REDUCTION
        self.here, self.overall = (
            MaskedSequential(
                convolution(channels, narrow, 1),
                MaskedBatchNorm(narrow),
                nn.ReLU(),
                convolution(narrow, channels, 1),
                MaskedBatchNorm(channels),
            )
            for _ in range(2)
        )

    def forward(self, x: Tensor, rows: Tensor, here: MaskedSequential | None = None) -> Tensor:
        mean = x.mean(tuple(range(2, x.ndim)), keepdim=True)
        return ((here or self.here)(x, rows) + self.overall(mean, rows)).sigmoid()


class Fusion(nn.Module):
    def __init__(
        self, fusion_type: str, channels: int, crop_layers: list[nn.Module], time_axis: int
    ) -> None:
        """`crop_layers` shrink a crop to a third of the overview's length along `time_axis`."""
        super().__init__()
        self.method, _, axes = fusion_type.partition("_")
        self.time_axis = time_axis
        self.crop_encoder = MaskedSequential(*crop_layers)
        if self.method != "daf":
            self.gate = Gate(channels, int(axes[0]))
        if self.method == "iaff":
            # As in LAION-CLAP, the second round has its own weights for each place only.
            self.second_here = Gate(channels, int(axes[0])).here

    def forward(self, overview: Tensor, crops: Tensor, longer: Tensor) -> Tensor:
        """Return the overview (batch, channels, ...), fused where `longer` (batch,) is True.

        Args:
            crops: (batch, 3, ...), each as `crop_layers` take it.
        """
        count = crops.shape[1]
        encoded = self.crop_encoder(crops.flatten(0, 1), longer.repeat_interleave(count))
        joined = torch.cat(encoded.unflatten(0, (-1, count)).unbind(1), self.time_axis)
        lacking = overview.shape[self.time_axis] - joined.shape[self.time_axis]
        joined = F.pad(joined, (0, 0) * (joined.ndim - 1 - self.time_axis) + (0, lacking))
        fused = self._mix(overview, joined, longer)
        return torch.where(longer.view(-1, *[1] * (fused.ndim - 1)), fused, overview)

    def _mix(self, overview: Tensor, crops: Tensor, longer: Tensor) -> Tensor:
        if self.method == "daf":
            return overview + crops
        difference = overview - crops
        mixed = crops + self.gate(overview + crops, longer) * difference
        if self.method == "aff":
            return 2 * mixed
        return crops + self.gate(mixed, longer, self.second_here) * difference


# ---- How HTS-AT and PANN begin: batch norm over the mel bands, 1-D fusion, then SpecAugment.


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
