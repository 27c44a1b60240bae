"""HTS-AT: a Swin transformer over the spectrogram folded into a square (Chen et al., 2022)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.audio.specaugment import blank_stripes
from open_clap.config import FrontEndConfig, ModelConfig
from open_clap.errors import InputError
from open_clap.towers.base import Tower, TowerOutput
from open_clap.towers.swin import WINDOW, PatchMerging, SwinBlock

IMAGE = 256
PATCH = 4
HEADS = (4, 8, 16, 32)


class HTSAT(Tower):
    fixed_length = True
    stretch: Tensor
    survival: Tensor

    def __init__(self, config: ModelConfig, width: int, depths: tuple[int, ...]) -> None:
        super().__init__()
        self.dim = width * 2 ** (len(depths) - 1)
        self.input_norm = nn.BatchNorm1d(config.front_end.mels)
        self.patch_embedding = nn.Conv2d(1, width, PATCH, stride=PATCH)
        self.patch_norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(_layers(width, depths))
        self.norm = nn.LayerNorm(self.dim)
        self.register_buffer("stretch", _stretch_matrix(config.front_end), persistent=False)
        survival = 1 - torch.linspace(0, config.drop_path, sum(depths))
        self.register_buffer("survival", survival, persistent=False)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def forward(self, features: Tensor, mask: Tensor, stripes: Tensor | None) -> TowerOutput:
        """Encode full-length clips. The 64 tokens are the last 8 x 8 grid, row by row."""
        with torch.autocast(features.device.type, enabled=False):
            features = self.input_norm(features.transpose(1, 2)).transpose(1, 2)
            image = self._fold(blank_stripes(features, stripes))
        patches = self.patch_embedding(image).permute(0, 2, 3, 1)
        x = self.patch_norm(patches.float())
        branch_scales = iter(self._drop_path(len(x)))
        for layer in self.layers:
            x = layer(x, next(branch_scales)) if isinstance(layer, SwinBlock) else layer(x)
        tokens = self.norm(x).flatten(1, 2)
        return TowerOutput(tokens, mask.new_ones(tokens.shape[:2]), tokens.mean(1))

    def _fold(self, features: Tensor) -> Tensor:
        """Stretch (batch, frames, mels) in time, and stack its pieces as (batch, 1, 256, 256)."""
        pieces = (features.transpose(1, 2) @ self.stretch).unflatten(2, (-1, IMAGE))
        return pieces.transpose(1, 2).reshape(-1, 1, IMAGE, IMAGE)

    def _drop_path(self, batch: int) -> Tensor:
        """Scales (blocks, 2, batch) of the residual branches: 0 where dropped, 1 on average.

        Drawn here, they let all blocks of a shape share one compiled graph, with no randomness.
        """
        survival = self.survival[:, None, None].expand(-1, 2, batch)
        return survival.bernoulli() / survival if self.training else torch.ones_like(survival)


def _layers(width: int, depths: tuple[int, ...]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    grid = IMAGE // PATCH
    for depth, heads in zip(depths, HEADS, strict=True):
        if layers:
            layers.append(PatchMerging(width))
            width, grid = 2 * width, grid // 2
        shift = WINDOW // 2 if grid > WINDOW else 0
        layers += [SwinBlock(width, heads, grid, shift * (block % 2)) for block in range(depth)]
    return layers


def _stretch_matrix(front_end: FrontEndConfig) -> Tensor:
    """Bicubic interpolation in time, as a matrix (frames, stretched frames)."""
    if IMAGE % front_end.mels:
        raise InputError(f"HTS-AT needs --mels to divide {IMAGE}, got {front_end.mels}")
    frames, stretched = front_end.clip_frames, IMAGE * IMAGE // front_end.mels
    if frames > stretched:
        raise InputError(
            f"HTS-AT takes at most {stretched} frames of {front_end.mels} mels, but a clip has "
            f"{frames}: lower --clip-seconds or raise --hop-samples"
        )
    identity = torch.eye(frames)[None, None]
    return F.interpolate(identity, (frames, stretched), mode="bicubic", align_corners=True)[0, 0]
