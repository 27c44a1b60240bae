"""Change a training clip's level, and add noise to it."""

import numpy as np
import torch
from torch import Tensor

from open_clap.audio.fit import Clip
from open_clap.audio.logmel import SILENCE_DB
from training.settings.methods import AugmentConfig


def augmented(clip: Clip, config: AugmentConfig, random: np.random.RandomState) -> Clip:
    """Log-mels take only the gain."""
    gain_db = random.uniform(-config.gain_db, config.gain_db)
    if clip.audio.ndim > 1:
        louder = (clip.audio.float() + gain_db).clamp(min=SILENCE_DB)
        return clip._replace(audio=louder.where(clip.audio > SILENCE_DB, SILENCE_DB).to(clip.audio))
    clip = clip.in_floats()
    samples = (clip.audio if clip.views is None else clip.views) * 10 ** (gain_db / 20)
    if config.noise_snr_db and random.rand() < config.noise_chance:
        snr_db = random.uniform(min(config.noise_snr_db), max(config.noise_snr_db))
        samples += _noise(samples, random.randint(2**31)) * 10 ** (-snr_db / 20)
    return clip._replace(**{"audio" if clip.views is None else "views": samples})  # type: ignore[arg-type]


def _noise(samples: Tensor, seed: int) -> Tensor:
    """White, and as loud as the samples are on average."""
    noise = torch.randn(samples.shape, generator=torch.Generator().manual_seed(seed))
    return noise * samples.square().mean().sqrt()
