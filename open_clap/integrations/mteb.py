"""Run a model on the audio and audio-text tasks of MTEB."""

from typing import Any

import numpy as np
import torch
from mteb.models.abs_encoder import AbsEncoder
from mteb.models.model_meta import ModelMeta, ScoringFunction
from torch import Tensor
from torch.nn import functional as F

from open_clap.devices import working_device
from open_clap.huggingface import Location
from open_clap.integrations.decoded import waveform_of
from open_clap.messages import public_name
from open_clap.model import CLAP
from open_clap.weights.checkpoint import fingerprint
from open_clap.weights.loading import load


class MTEBEncoder(AbsEncoder):
    """A model as `mteb.evaluate` takes it."""

    def __init__(self, model: CLAP | Location, name: str | None = None, **options: Any) -> None:
        """Wrap a model, or load one with the `options` of `open_clap.load`.

        MTEB keeps results by name and revision. The revision is the weights' fingerprint, so a
        model that was trained further is scored again.
        """
        if not isinstance(model, CLAP):
            name = name or f"open_clap/{public_name(str(model)).rpartition('/')[2]}"
            model = load(model, **{"device": working_device("auto"), **options})
        self.model = model
        about = {
            "name": name or "open_clap/model",
            "revision": fingerprint(model.state_dict())[:12],
            "modalities": ["audio", "text"],
            "embed_dim": model.config.embed_dim,
            "max_tokens": model.config.text_max_length,
            "n_parameters": sum(one.numel() for one in model.parameters()),
            "similarity_fn_name": ScoringFunction.COSINE,
            "framework": ["PyTorch"],
            "use_instructions": False,
        }
        self.mteb_model_meta = ModelMeta.create_empty(about)

    def encode(self, inputs: Any, **_: Any) -> np.ndarray:
        """Embed a loader's batches as (rows, dim). A row with audio and text gets their mean."""
        return torch.cat([self._embed(batch).cpu() for batch in inputs]).numpy()

    def _embed(self, batch: dict[str, Any]) -> Tensor:
        model, sides = self.model, []
        if "text" in batch:
            sides.append(model.embed_text(batch["text"], progress=False))
        if "audio" in batch:
            rate, clips = model.config.front_end.sample_rate, batch["audio"]
            waveforms = [waveform_of(clip, rate) for clip in clips]
            sides.append(model.embed_audio(waveforms, sample_rate=rate, progress=False))
        return F.normalize(torch.stack(sides).sum(0))
