"""SpecAugment: stripes of the spectrogram that training blanks out.

Stripes are drawn with the clip, on the host, so they do not depend on which process gets it.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from open_clap.errors import require_range

if TYPE_CHECKING:
    from numpy.random import RandomState
    from torch import Tensor

Stripe = tuple[int, int, int, int]
"""First frame, end frame, first mel, end mel."""

# Without a cap, one stripe sized for ten seconds could hide all of a half-second clip.
MAX_STRIPE_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class SpecAugmentConfig:
    """SpecAugment"""

    time_masks: int = 2
    """Stripes across time in each training clip."""
    time_mask_frames: int = 63
    """Widest time stripe; never more than a fifth of the clip."""
    mel_masks: int = 2
    """Stripes across the mel bands in each training clip."""
    mel_mask_bands: int = 7
    """Widest mel stripe; never more than a fifth of the bands."""

    def __post_init__(self) -> None:
        require_range(self, "time_masks", "time_mask_frames", "mel_masks", "mel_mask_bands")


def draw_stripes(
    config: SpecAugmentConfig, frames: int, mels: int, random: "RandomState"
) -> list[Stripe]:
    """Draw the stripes of one spectrogram of `frames` by `mels`."""

    def span(size: int, widest: int) -> tuple[int, int]:
        width = random.randint(min(widest, int(size * MAX_STRIPE_SHARE)) + 1)
        start = random.randint(size - width + 1)
        return start, start + width

    in_time = [(*span(frames, config.time_mask_frames), 0, mels) for _ in range(config.time_masks)]
    in_mels = [(0, frames, *span(mels, config.mel_mask_bands)) for _ in range(config.mel_masks)]
    return in_time + in_mels


def blank_stripes(features: "Tensor", stripes: "Tensor | None") -> "Tensor":
    """Set stripes to zero, which after normalisation is an average level.

    Args:
        features: (batch, frames, mels), or (batch, views, frames, mels); views share stripes.
        stripes: (batch, stripes, 4), integers laid out as `Stripe`; None blanks nothing.
    """
    import torch

    if stripes is None:
        return features
    frame, mel = (torch.arange(size, device=features.device) for size in features.shape[-2:])
    first_frame, end_frame, first_mel, end_mel = stripes[..., None].unbind(2)
    in_time = (frame >= first_frame) & (frame < end_frame)
    in_mels = (mel >= first_mel) & (mel < end_mel)
    # A product counts the stripes over each cell, many times faster than logic would.
    hidden = in_time.float().mT @ in_mels.float() > 0
    return features.masked_fill(hidden[:, None] if features.ndim == 4 else hidden, 0)
