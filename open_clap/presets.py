"""Settings that bring others with them, so that a tower's name is enough to choose it."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from open_clap.config import CLIP_TEXT, FrontEndConfig, ModelConfig
from open_clap.errors import InputError
from open_clap.huggingface import encoder_front_end, fetching, is_location
from open_clap.plugins import pinned_plugin

VARIANTS: dict[str, dict[str, Any]] = {
    "HTSAT-tiny-win-1536": {"amodel": "HTSAT-tiny", "fft_samples": 1536},
    "PANN-14-win-1536": {"amodel": "PANN-14", "fft_samples": 1536},
    "PANN-14-fmax-18k": {"amodel": "PANN-14", "fmax": 18000.0},
    "PANN-14-fmax-8k-20s": {
        "amodel": "PANN-14",
        "fmax": 8000.0,
        "hop_samples": 360,
        "clip_seconds": 20.0,
    },
    "PANN-14-tiny-transformer": {"amodel": "PANN-14", "text_depth": 4},
}
CLIP_DEFAULTS = {
    "text_width": 512,
    "text_depth": 12,
    "text_heads": 8,
    "tokenizer": "openai/clip-vit-base-patch32",
}
FRONT_END_SETTINGS = tuple(setting.name for setting in fields(FrontEndConfig))


def model_config(**settings: Any) -> ModelConfig:
    """Make a config as the trainer's flags would: from flat settings, and those they imply."""
    known = flat_settings(ModelConfig())
    if unknown := sorted(settings.keys() - known.keys()):
        raise InputError(f"unknown setting {unknown[0]!r}; a model has {', '.join(known)}")
    settings = with_defaults(with_implied(settings))
    front_end = {name: settings.pop(name) for name in FRONT_END_SETTINGS if name in settings}
    return ModelConfig(front_end=FrontEndConfig(**front_end), **settings)


def flat_settings(config: ModelConfig) -> dict[str, Any]:
    settings = asdict(config)
    front_end = settings.pop("front_end")
    return settings | front_end


def with_implied(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Add what one layer of settings implies, which thereby wins over the layers below it."""
    amodel, settings = layer.get("amodel", ""), dict(layer)
    settings |= {name: pinned_plugin(layer[name]) for name in ("amodel", "tmodel") if name in layer}
    if "enable_fusion" in layer:
        fused = layer["enable_fusion"]
        settings.setdefault("data_truncating", "fusion" if fused else "rand_trunc")
        if not fused:
            settings.setdefault("fusion_type", None)
    if amodel in VARIANTS:
        return VARIANTS[amodel] | settings | {"amodel": VARIANTS[amodel]["amodel"]}
    # A saved model or run spells everything out, and so needs no network.
    if is_location(amodel) and not layer.keys() >= set(FRONT_END_SETTINGS):
        from transformers import FeatureExtractionMixin

        with fetching("audio encoder", amodel) as place:
            extractor, _ = FeatureExtractionMixin.get_feature_extractor_dict(**place)
        return encoder_front_end(extractor) | settings
    return settings


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Add the defaults that depend on other settings, once all layers are merged."""
    return (CLIP_DEFAULTS if settings.get("tmodel") == CLIP_TEXT else {}) | dict(settings)
