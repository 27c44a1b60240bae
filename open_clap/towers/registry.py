"""Find a tower by its name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from open_clap.config import CLIP_TEXT, PATCH_TRANSFORMER, TEXT_TRANSFORMER, VARIANTS, ModelConfig
from open_clap.errors import InputError
from open_clap.huggingface import Location, is_location, read_architecture
from open_clap.plugins import is_plugin, load_plugin, require_arguments
from open_clap.towers.base import AudioTower, Tower
from open_clap.towers.htsat import HTSAT
from open_clap.towers.huggingface_audio import AST, HuggingFaceAudio, PEAudio, Wav2Vec2, Whisper
from open_clap.towers.huggingface_text import HuggingFaceText
from open_clap.towers.pann import PANN
from open_clap.towers.small_cnn import SmallCNN
from open_clap.towers.spectrogram_transformer import PatchTransformer, SpectrogramTransformer
from open_clap.towers.transformer import ClipText, TextTransformer

AUDIO_TOWERS: dict[str, Callable[[ModelConfig], AudioTower]] = {
    "HTSAT-tiny": partial(HTSAT, width=96, depths=(2, 2, 6, 2)),
    "HTSAT-base": partial(HTSAT, width=128, depths=(2, 2, 12, 2)),
    "HTSAT-large": partial(HTSAT, width=256, depths=(2, 2, 12, 2)),
    "PANN-6": partial(PANN, depth=4, kernels=(5,)),
    "PANN-10": partial(PANN, depth=5, kernels=(3, 3)),
    "PANN-14": partial(PANN, depth=6, kernels=(3, 3)),
    "small-cnn": SmallCNN,
    "spectrogram-transformer": SpectrogramTransformer,
    PATCH_TRANSFORMER: PatchTransformer,
}

AUDIO_FAMILIES: dict[str, type[HuggingFaceAudio]] = {
    "audio-spectrogram-transformer": AST,
    "data2vec-audio": Wav2Vec2,
    "hubert": Wav2Vec2,
    "pe_audio_encoder": PEAudio,
    "wav2vec2": Wav2Vec2,
    "wavlm": Wav2Vec2,
    "whisper": Whisper,
}
"""Hugging Face encoders, by their `model_type`."""

TEXT_TOWERS: dict[str, Callable[[ModelConfig, int], Tower]] = {
    TEXT_TRANSFORMER: TextTransformer,
    CLIP_TEXT: ClipText,
}
"""These also take the size of `--tokenizer`'s vocabulary. Other names are Hugging Face's."""


def create_audio_tower(config: ModelConfig, saved: Location | None = None) -> AudioTower:
    """Build the audio tower; a Hugging Face one from the architecture in `saved`, if given."""
    if config.amodel in AUDIO_TOWERS:
        tower = AUDIO_TOWERS[config.amodel](config)
    elif is_plugin(config.amodel):
        tower = _users_own(AudioTower, "--amodel", config.amodel, config)
    elif config.amodel in VARIANTS:
        raise InputError(f"{config.amodel} stands for several settings: use model_config()")
    elif saved or is_location(config.amodel):
        family = read_architecture("audio encoder", saved or config.amodel).model_type
        if family not in AUDIO_FAMILIES:
            raise InputError(
                f"--amodel {config.amodel} is a {family} model, not one of "
                f"{', '.join(AUDIO_FAMILIES)}; --pretrained-audio takes a CLAP model's audio tower"
            )
        tower = AUDIO_FAMILIES[family].create(config, saved)
    else:
        raise InputError(
            f"--amodel must be one of {', '.join([*AUDIO_TOWERS, *VARIANTS])}, a file.py:Class, "
            f"or a Hugging Face encoder's name or folder, got {config.amodel!r}"
        )
    if config.fusion and not tower.can_fuse:
        raise InputError(f"{config.amodel} has no feature fusion: leave out --enable-fusion")
    return tower


def create_text_tower(config: ModelConfig, vocabulary_size: int, saved: Location | None) -> Tower:
    """Build the text tower; a Hugging Face one from the architecture in `saved`, if given."""
    if is_plugin(config.tmodel):
        return _users_own(Tower, "--tmodel", config.tmodel, config, vocabulary_size)
    if config.tmodel not in TEXT_TOWERS:
        return HuggingFaceText.create(config, saved)
    if config.text_pooling in ("pooler", "padded_mean"):
        raise InputError(f"--text-pooling {config.text_pooling} is for Hugging Face encoders")
    return TEXT_TOWERS[config.tmodel](config, vocabulary_size)


def _users_own(base: type[Tower], setting: str, reference: str, *arguments: Any) -> Any:
    create = load_plugin(reference, setting)
    require_arguments(create, f"{setting} {reference}", *arguments)
    if not isinstance(tower := create(*arguments), base) or not hasattr(tower, "dim"):
        raise InputError(
            f"{setting} {reference} must be a subclass of open_clap.towers.base.{base.__name__} "
            "that sets dim"
        )
    return tower
