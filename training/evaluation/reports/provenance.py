"""The record of how a result was made: all that it takes to get the number again."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from open_clap.model import CLAP
from open_clap.prompts import DEFAULT_PROMPT
from training.evaluation.validation_set import ValidationSet
from training.run.versions import versions
from training.settings.sections import Settings


def provenance(
    weights: dict[str, Any], settings: Settings, sets: Sequence[ValidationSet], texts: bool
) -> dict[str, Any]:
    """`texts` adds each class's texts, which zero-shot scores depend on."""
    fused = settings.model.enable_fusion
    return {
        "weights": weights,
        "preprocessing": {
            **asdict(settings.model.front_end),
            "long_clips": "an overview and three central crops" if fused else "the centre crop",
            "resampler": "soxr HQ",
            "text_max_length": settings.model.text_max_length,
            "precision": settings.hardware.precision,
        },
        "sets": {
            data.name: {
                "source": str(data.spec.absolute()),
                "where": list(settings.data.val_where),
                "fingerprint": data.source.fingerprint,
                "prompts": list(data.prompts or [DEFAULT_PROMPT]),
                **({"class_texts": data.class_texts} if texts else {}),
            }
            for data in sets
        },
        "bootstrap": settings.evaluation.bootstrap,
        **versions(),
    }


def describe_weights(model: CLAP, source: str | None) -> dict[str, Any]:
    """The checksum is of the tensors, and so the same whichever format they came in."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
    config = model.config
    towers = {"amodel": config.amodel, "tmodel": config.tmodel, "fusion": config.fusion}
    return {"source": source, "sha256": digest.hexdigest(), **towers}
