"""The record of how a result was made: all that it takes to get the number again."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from open_clap.config import DEFAULT_PROMPT, ModelConfig
from open_clap.huggingface import commit_of
from open_clap.io.urls import redacted_settings
from open_clap.model import CLAP
from training.evaluation.validation_set import ValidationSet
from training.settings.versions import versions


def provenance(
    weights: dict[str, Any],
    model: ModelConfig,
    precision: str,
    sets: Sequence[ValidationSet],
    texts: bool = False,
) -> dict[str, Any]:
    """Record how a result was made. `texts` adds each class's, which zero-shot scores rest on."""
    fused = model.enable_fusion
    return {
        "weights": weights,
        "preprocessing": {
            **asdict(model.front_end),
            "long_clips": "an overview and three central crops" if fused else "the centre crop",
            "resampler": "soxr HQ",
            "text_max_length": model.text_max_length,
            "precision": precision,
        },
        "sets": {
            data.name: {
                **redacted_settings({"source": str(data.spec.absolute())}),
                "where": list(data.where),
                "fingerprint": data.source.fingerprint,
                "prompts": list(data.prompts or [DEFAULT_PROMPT]),
                **({"class_texts": data.class_texts} if texts else {}),
            }
            for data in sets
        },
        "bootstrap": sets[0].resamples,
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
    origin = {"commit": commit} if source and (commit := commit_of(source)) else {}
    return {
        **redacted_settings({"source": source}),
        **origin,
        "sha256": digest.hexdigest(),
        **towers,
        **({"truncate_dim": config.embed_dim} if model.is_truncated else {}),
    }
