"""Contrastive losses."""

import torch
from torch import Tensor
from torch.nn import functional as F


def info_nce(audio: Tensor, text: Tensor, scale: Tensor, rows: range | None = None) -> Tensor:
    """Symmetric InfoNCE, in float32: each clip must pick its caption, and each caption its clip.

    Args:
        audio, text: (batch, dim), of unit length; row i of each is a pair.
        scale: (1,), the factor from cosines to logits.
        rows: the consecutive pairs whose terms are computed, by default all. The others serve
            only as negatives, so equal shares of the rows average to the whole loss.

    Returns:
        (rows,): each pair's mean of both directions' cross-entropies. Their mean is the loss.
    """
    rows = range(len(audio)) if rows is None else rows
    own = slice(rows.start, rows.stop)
    targets = torch.arange(rows.start, rows.stop, device=audio.device)
    with torch.autocast(audio.device.type, enabled=False):
        audio_to_text = F.cross_entropy((scale * audio[own]) @ text.T, targets, reduction="none")
        text_to_audio = F.cross_entropy((scale * text[own]) @ audio.T, targets, reduction="none")
    return (audio_to_text + text_to_audio) / 2
