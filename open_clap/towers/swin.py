"""Swin's layers: attention within shifted windows, and patch merging.

Tokens stay on their square grid throughout, as (batch, rows, columns, dim).
"""

import torch
from torch import Tensor, nn

from open_clap.towers.attention import attend
from open_clap.towers.transformer import mlp

WINDOW = 8
# Published weights were trained with this in place of minus infinity.
MASKED = -100.0


class SwinBlock(nn.Module):
    def __init__(self, width: int, heads: int, grid: int, shift: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = WindowAttention(width, heads, grid, shift)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = mlp(width)

    def forward(self, x: Tensor, branch_scales: Tensor) -> Tensor:
        """Apply both branches, each scaled per clip by its row of `branch_scales` (2, batch)."""
        attention_scale, mlp_scale = branch_scales[..., None, None, None]
        x = torch.addcmul(x, attention_scale, self.attention(self.attention_norm(x)))
        return torch.addcmul(x, mlp_scale, self.mlp(self.mlp_norm(x)))


class WindowAttention(nn.Module):
    offset_index: Tensor
    seam_mask: Tensor

    def __init__(self, width: int, heads: int, grid: int, shift: int) -> None:
        super().__init__()
        self.heads = heads
        self.shift = shift
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.position_bias = nn.Parameter(torch.empty((2 * WINDOW - 1) ** 2, heads))
        nn.init.trunc_normal_(self.position_bias, std=0.02)
        self.register_buffer("offset_index", _offset_index(), persistent=False)
        self.register_buffer("seam_mask", _seam_mask(grid, shift), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, grid = x.shape[:2]
        if self.shift:
            x = x.roll((-self.shift, -self.shift), (1, 2))
        qkv = self.qkv(_to_windows(x)).unflatten(3, (3, self.heads, -1))
        # Windows count as further heads, so that one bias serves the whole batch:
        # each of the three is (batch, windows * heads, tokens, head_dim).
        query, key, value = (part.transpose(2, 3).flatten(1, 2) for part in qkv.unbind(3))
        bias = self.position_bias[self.offset_index].permute(2, 0, 1) + self.seam_mask[:, None]
        attended = attend(query, key, value, bias.flatten(0, 1)[None].contiguous())
        attended = attended.unflatten(1, (-1, self.heads)).transpose(2, 3)
        side = grid // WINDOW
        windows = attended.reshape(batch, side, side, WINDOW, WINDOW, -1)
        x = self.out(windows.transpose(2, 3).reshape(x.shape))
        return x.roll((self.shift, self.shift), (1, 2)) if self.shift else x


class PatchMerging(nn.Module):
    """Halve the grid and double the channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, grid, _, dim = x.shape
        squares = x.reshape(batch, grid // 2, 2, grid // 2, 2, dim)
        # A square's four tokens are joined column by column.
        joined = squares.permute(0, 1, 3, 4, 2, 5).flatten(3)
        return self.reduction(self.norm(joined)).to(x.dtype)


def _to_windows(x: Tensor) -> Tensor:
    """(batch, rows, columns, dim) to (batch, windows, tokens, dim)."""
    batch, grid, _, dim = x.shape
    side = grid // WINDOW
    split = x.reshape(batch, side, WINDOW, side, WINDOW, dim)
    return split.transpose(2, 3).reshape(batch, side * side, WINDOW * WINDOW, dim)


def _offset_index() -> Tensor:
    """For each query and key of a window, the bias row of their offset: (tokens, tokens)."""
    places = torch.cartesian_prod(torch.arange(WINDOW), torch.arange(WINDOW))
    rows, columns = (places[:, None] - places[None] + WINDOW - 1).unbind(2)
    return rows * (2 * WINDOW - 1) + columns


def _seam_mask(grid: int, shift: int) -> Tensor:
    """Keep apart tokens that only the roll made neighbours: (windows, tokens, tokens)."""
    wrapped = torch.arange(grid) >= grid - shift
    regions = _to_windows((2 * wrapped[:, None] + wrapped)[None, :, :, None])[0]
    return (regions != regions.transpose(1, 2)) * MASKED
