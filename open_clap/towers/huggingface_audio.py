"""What the audio towers that wrap a Hugging Face encoder share."""

import warnings
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import nn

from open_clap.config import ModelConfig
from open_clap.errors import InputError, flag
from open_clap.huggingface import Location, encoder_front_end, fetching, load_encoder, longest_stack
from open_clap.towers.base import AudioTower


class HuggingFaceAudio(AudioTower):
    """A subclass takes `(config, model, extractor)`, and computes the extractor's features itself,
    in batches on the device."""

    # These encoders cannot mask padding, or were not trained to.
    fixed_length = True
    overrides: ClassVar[dict[str, Any]] = {}
    """Changes to the published architecture, such that every parameter gets a gradient."""

    def __init__(self, front_end: nn.Module, encoder: Any, extractor: Any) -> None:
        super().__init__(front_end)
        self.encoder = encoder.train()
        self.extractor = extractor
        self.dim = encoder.config.hidden_size

    @classmethod
    def create(cls, config: ModelConfig, saved: Location | None) -> Self:
        """Start from the published weights or, with the files of `save`, from random ones."""
        from transformers import AutoFeatureExtractor

        # transformers causes these itself, with AST's published filters and with WavLM's mask.
        warnings.filterwarnings("ignore", "At least one mel filter|Support for mismatched key_pad")
        with fetching("audio encoder", saved or config.amodel) as place:
            extractor = AutoFeatureExtractor.from_pretrained(**place, trust_remote_code=False)
        for setting, value in encoder_front_end(extractor.to_dict()).items():
            if (given := getattr(config.front_end, setting)) != value:
                raise InputError(
                    f"{config.amodel} was trained with {flag(setting)} {value}, not {given}"
                )
        model = load_encoder(
            "audio encoder", saved or config.amodel, weights=not saved, **cls.overrides
        )
        return cls(config, model, extractor)  # type: ignore[arg-type]

    def save(self, folder: Path) -> None:
        self.encoder.config.save_pretrained(folder)
        self.extractor.save_pretrained(folder)

    def blocks(self) -> list[nn.Module]:
        # Not the convolutions before it, which may outnumber the transformer's layers.
        return longest_stack(getattr(self.encoder, "encoder", self.encoder))
