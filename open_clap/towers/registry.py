"""Find a tower by its name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from open_clap.config import TEXT_TRANSFORMER, ModelConfig
from open_clap.errors import InputError
from open_clap.towers.base import Tower
from open_clap.towers.htsat import HTSAT
from open_clap.towers.huggingface_text import HuggingFaceText
from open_clap.towers.spectrogram_transformer import SpectrogramTransformer
from open_clap.towers.text_transformer import TextTransformer

AUDIO_TOWERS: dict[str, Callable[[ModelConfig], Tower]] = {
    "HTSAT-tiny": partial(HTSAT, width=96, depths=(2, 2, 6, 2)),
    "HTSAT-base": partial(HTSAT, width=128, depths=(2, 2, 12, 2)),
    "HTSAT-large": partial(HTSAT, width=256, depths=(2, 2, 12, 2)),
    "spectrogram-transformer": SpectrogramTransformer,
}


def create_audio_tower(config: ModelConfig) -> Tower:
    if config.amodel not in AUDIO_TOWERS:
        raise InputError(
            f"--amodel must be one of {', '.join(AUDIO_TOWERS)}, got {config.amodel!r}"
        )
    return AUDIO_TOWERS[config.amodel](config)


def create_text_tower(config: ModelConfig, vocabulary_size: int, saved: Path | None) -> Tower:
    """Build the text tower, from the architecture in the folder `saved` if there is one."""
    if config.tmodel == TEXT_TRANSFORMER:
        return TextTransformer(config, vocabulary_size)
    if saved:
        return HuggingFaceText.from_architecture(config, saved)
    return HuggingFaceText.download(config)
