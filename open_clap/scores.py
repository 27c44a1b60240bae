"""Judge audio with a model: CLAP score against captions, and FAD and KAD against other audio."""

import logging
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from open_clap.audio.arrays import Audio, split_audio
from open_clap.errors import InputError
from open_clap.inference import inferring, strings
from open_clap.model import CLAP

log = logging.getLogger(__name__)

AT_ONCE, CLIPS_FOR_BANDWIDTH = 2048, 5000


def clap_score(
    model: CLAP,
    audio: Audio | Iterable[Audio],
    captions: str | Iterable[str],
    *,
    sample_rate: float | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """Compute the cosine between each recording and its caption. Its scale differs by model.

    Args:
        audio: anything that `CLAP.embed_audio` takes.
        captions: one for each recording, or one for all.

    Returns:
        (recordings,).
    """
    items, texts = split_audio(audio)[0], strings(captions, "caption")
    if len(texts) not in (1, len(items)):
        raise InputError(f"there are {len(items)} recordings, and {len(texts)} captions")
    embeddings = model.embed_audio(items, sample_rate=sample_rate, batch_size=batch_size)
    return paired_scores(model, embeddings, model.embed_text(texts))


def paired_scores(model: CLAP, audio: Tensor, text: Tensor) -> Tensor:
    """Score row with row of two (pairs, dim) embeddings: the diagonal of `CLAP.similarities`."""
    if not model.config.clap_mlploss:
        return (audio * text).sum(1)
    with inferring(model, gradients=audio.requires_grad):
        return (model.audio_for_scoring(audio) * model.text_for_scoring(text)).sum(1)


def fad(reference: ArrayLike, generated: ArrayLike) -> float:
    """Compute the Fréchet audio distance between two sets of embeddings, each (clips, dim).

    It is that between Gaussians with the sets' means and unbiased covariances. Small sets make it
    too large, so one with no more clips than dimensions gets a warning.
    """
    sets = _sets(reference, generated)
    if is_too_small_for_fad(*sets):
        log.warning(
            f"{min(map(len, sets))} clips are too few for FAD in {sets[0].shape[1]} dimensions: it "
            "comes out too large. Compare it only between sets of the same sizes, or use KAD"
        )
    # With each covariance as R.T @ R, the trace of the root is a sum of singular values.
    a, b = (torch.linalg.qr(x - x.mean(0), mode="r").R / (len(x) - 1) ** 0.5 for x in sets)
    spreads = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return max(0.0, ((sets[0].mean(0) - sets[1].mean(0)).square().sum() + spreads).item())


def is_too_small_for_fad(*sets: Tensor | np.ndarray) -> bool:
    """Whether the covariance of any of these (clips, dim) is singular."""
    return any(len(one) <= one.shape[1] for one in sets)


def kad(reference: ArrayLike, generated: ArrayLike, bandwidth: float | None = None) -> float:
    """Compute the kernel audio distance (Chung et al., 2025) between embeddings (clips, dim).

    It is 100 times the unbiased squared MMD, so it suits small sets, and can be slightly negative.

    Args:
        bandwidth: the Gaussian kernel's. By default it is the `median_distance` of the reference,
            so that all systems which are held against one reference share a kernel.
    """
    a, b = _sets(reference, generated)
    width = median_distance(a) if bandwidth is None else bandwidth
    if not 0 < width < torch.inf:
        cause = (
            "most of the reference's clips are the same" if bandwidth is None else f"got {width}"
        )
        raise InputError(f"KAD needs a bandwidth above 0: {cause}")

    def total(x: Tensor, y: Tensor) -> float:
        pairs = ((some, more) for some in x.split(AT_ONCE) for more in y.split(AT_ONCE))
        return sum((-0.5 * (torch.cdist(*two) / width) ** 2).exp().sum().item() for two in pairs)

    within = sum((total(x, x) - len(x)) / (len(x) * (len(x) - 1)) for x in (a, b))
    return 100 * (within - 2 * total(a, b) / (len(a) * len(b)))


def median_distance(embeddings: ArrayLike) -> float:
    """Find the median distance between two rows, among up to 5,000 that are evenly spread."""
    (rows,) = _sets(embeddings)
    return float(np.median(torch.pdist(rows[:: -(-len(rows) // CLIPS_FOR_BANDWIDTH)])))


def _sets(*given: ArrayLike) -> list[Tensor]:
    sets = [torch.as_tensor(one).detach().cpu().double() for one in given]
    for one in sets:
        if one.ndim != 2 or len(one) < 2:
            raise InputError(f"a distance needs (clips, dim) with 2 clips, got {tuple(one.shape)}")
        if not one.isfinite().all():
            raise InputError("a distance needs finite embeddings")
    if len(dims := {one.shape[1] for one in sets}) > 1:
        raise InputError(
            f"embeddings of {min(dims)} and {max(dims)} numbers are of different models"
        )
    return sets
