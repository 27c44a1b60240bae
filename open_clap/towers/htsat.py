"""HTS-AT: a Swin transformer over the spectrogram folded into a square (Chen et al., 2022)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.audio.fit import CROPS
from open_clap.audio.logmel import LogMel
from open_clap.config import FrontEndConfig, ModelConfig
from open_clap.errors import InputError
from open_clap.kernels.layers import only_infers
from open_clap.kernels.windows import MASKED, WINDOW
from open_clap.towers.base import AudioInput, AudioTower, TowerOutput, unpadded, without_padding
from open_clap.towers.fusion import Fusion, MelInput
from open_clap.towers.swin import PatchMerging, SwinBlock

IMAGE = 256
PATCH = 4
HEADS = (4, 8, 16, 32)


class Stage(nn.Module):
    def __init__(self, number: int, first_width: int, depth: int) -> None:
        super().__init__()
        width, self.grid = first_width * 2**number, IMAGE // PATCH // 2**number
        shift = WINDOW // 2 if self.grid > WINDOW else 0
        self.blocks = nn.ModuleList(
            SwinBlock(width, HEADS[number], self.grid, shift * (block % 2))
            for block in range(depth)
        )
        self.downsample = PatchMerging(width) if number < len(HEADS) - 1 else None

    def forward(self, x: Tensor, branch_scales: Iterator[Tensor], *mask: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, next(branch_scales), *mask)
        return self.downsample(x) if self.downsample else x


class HTSAT(AudioTower):
    fixed_length = True
    graphable = True
    can_fuse = True
    reads_lengths = False
    stretch: Tensor
    survival: Tensor

    def __init__(self, config: ModelConfig, width: int, depths: tuple[int, ...]) -> None:
        super().__init__(LogMel(config.front_end))
        self.width, self.depths = width, depths
        self.dim = width * 2 ** (len(depths) - 1)
        self.input = MelInput(config)
        self.patch_embedding = nn.Conv2d(self.input.channels, width, PATCH, stride=PATCH)
        self.patch_norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(Stage(n, width, depth) for n, depth in enumerate(depths))
        self.norm = nn.LayerNorm(self.dim)
        self.register_buffer("stretch", _stretch_matrix(config.front_end), persistent=False)
        self.strips = IMAGE // config.front_end.mels
        """The pieces of time that lie above each other in the image."""
        if self.strips <= WINDOW:
            self.step_seconds = config.front_end.clip_seconds / (self.strips * WINDOW)
        survival = 1 - torch.linspace(0, config.drop_path, sum(depths))
        self.register_buffer("survival", survival, persistent=False)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        self.fusion = None
        if config.fusion.endswith("2d"):
            wide = (PATCH, CROPS * PATCH)
            shrink = nn.Conv2d(1, width, wide, stride=wide)
            self.fusion = Fusion(config.fusion, width, [shrink], time_axis=3)

    def blocks(self) -> list[nn.Module]:
        return [part for part in self.modules() if isinstance(part, SwinBlock | PatchMerging)]

    def methods_to_compile(self) -> list[tuple[nn.Module, str]]:
        return [*super().methods_to_compile(), (self, "_as_tokens" if self.fusion else "_embed")]

    def forward(self, audio: AudioInput) -> TowerOutput:
        """Encode full-length clips. The 64 tokens are the last 8 x 8 grid, row by row."""
        return self._finish(*self._begin(audio))

    def with_steps(self, audio: AudioInput) -> tuple[TowerOutput, Tensor, Tensor]:
        """Run the last stage once more for the steps, with each hearing just its two neighbours.

        Otherwise that stage spreads every sound over the whole clip.
        """
        x, branch_scales = self._begin(audio)
        strips = torch.arange(WINDOW, device=x.device) // (WINDOW // self.strips)
        steps = (WINDOW * strips[:, None] + torch.arange(WINDOW, device=x.device)).flatten()
        mask = ((steps[:, None] - steps).abs() > 1) * MASKED
        local = self._finish(x, branch_scales, mask).tokens.unflatten(1, (self.strips, -1, WINDOW))
        return unpadded(self._finish(x, branch_scales), local.mean(2).flatten(1, 2))

    def _begin(self, audio: AudioInput) -> tuple[Tensor, list[Tensor]]:
        """Run all but the last stage. Return its input, and its blocks' branch scales."""
        x = self._embed(self.input(audio), audio.longer)
        branch_scales = iter(self._drop_path(x.shape[0]))
        for stage in self.layers[:-1]:
            x = stage(x, branch_scales)
        return x, [*branch_scales]

    def _finish(self, x: Tensor, branch_scales: list[Tensor], *mask: Tensor) -> TowerOutput:
        x = self.layers[-1](x, iter(branch_scales), *mask)
        tokens = self.norm(x.float()).flatten(1, 2)
        return without_padding(tokens, tokens.mean(1))

    def _embed(self, views: Tensor, longer: Tensor | None) -> Tensor:
        """Turn (batch, views, frames, mels) into the first stage's grid of tokens."""
        images = self._fold(views)
        patches = self.patch_embedding(images[:, : self.input.channels])
        if self.fusion and longer is not None:
            patches = self.fusion(patches, images[:, 1:, None], longer)
        return self._as_tokens(patches)

    def _as_tokens(self, patches: Tensor) -> Tensor:
        """Turn (batch, dim, rows, columns) into the residual stream, with the channels last."""
        x = self.patch_norm(patches.permute(0, 2, 3, 1).float())
        # A stream in bf16 halves the traffic of the first, narrow stages.
        return x.bfloat16() if patches.dtype == torch.bfloat16 else x

    def _fold(self, views: Tensor) -> Tensor:
        """Stretch each (frames, mels) view in time, and stack its pieces as (256, 256)."""
        if only_infers(self.patch_embedding, views):
            # The matrix is mostly zeros, and pays only on a GPU or for a gradient.
            stretched = _resize(views, self.stretch.shape[1], views.shape[3]).mT
        else:
            # A GPU's tensor cores may round it, as the convolution that follows would.
            with torch.autocast("cpu", enabled=False):
                stretched = views.transpose(2, 3) @ self.stretch
        return stretched.unflatten(3, (-1, IMAGE)).transpose(2, 3).flatten(2, 3)

    def _drop_path(self, batch: int) -> Tensor:
        """Draw the residual branches' scales (blocks, 2, batch): 0 where dropped, 1 on average.

        Drawn here, they let all blocks of a shape share one compiled graph, with no randomness.
        """
        survival = self.survival[:, None, None].expand(-1, 2, batch)
        return survival.bernoulli() / survival if self.training else torch.ones_like(survival)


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
    return _resize(torch.eye(frames)[None, None], frames, stretched)[0, 0]


def _resize(images: Tensor, rows: int, columns: int) -> Tensor:
    """Interpolate (batch, channels, any, any) to (batch, channels, rows, columns)."""
    return F.interpolate(images, (rows, columns), mode="bicubic", align_corners=True)
