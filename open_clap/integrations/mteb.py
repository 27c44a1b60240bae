"""Run a model on the audio and audio-text tasks of MTEB."""

from typing import Any

import numpy as np
import torch
from mteb.models.abs_encoder import AbsEncoder
from mteb.models.model_meta import ModelMeta, ScoringFunction
from mteb.similarity_functions import dot_score, pairwise_dot_score
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.arrays import waveform_of
from open_clap.devices import working_device
from open_clap.errors import InputError
from open_clap.huggingface import Location
from open_clap.inference import inferring
from open_clap.io.fingerprint import fingerprint_of
from open_clap.messages import public_name
from open_clap.model import CLAP
from open_clap.weights.loading import load


class MTEBEncoder(AbsEncoder):
    """A model as `mteb.evaluate` takes it."""

    def __init__(self, model: CLAP | Location, name: str | None = None, **options: Any) -> None:
        """Wrap a model, or load one with the `options` of `open_clap.load`.

        MTEB keeps results by name and revision. The revision is a hash of the model's present
        weights, its settings and the code that runs it, so a change to any is scored again.
        """
        if not isinstance(model, CLAP):
            name = name or f"open_clap/{public_name(str(model)).rpartition('/')[2]}"
            options["device"] = options.get("device") or working_device("auto")
            model = load(model, **options)
        elif options:
            raise InputError(f"{min(options)} is for loading a model, and this one is loaded")
        self.model, self.name = model, name or "open_clap/model"

    @property
    def mteb_model_meta(self) -> ModelMeta:
        model, has_mlps = self.model, self.model.config.clap_mlploss
        scoring = ScoringFunction.DOT_PRODUCT if has_mlps else ScoringFunction.COSINE
        about = {
            "name": self.name,
            "revision": fingerprint_of(model)[:12],
            "modalities": ["audio", "text"],
            "embed_dim": model.config.embed_dim,
            "max_tokens": model.config.text_max_length,
            "n_parameters": sum(one.numel() for one in model.parameters()),
            "similarity_fn_name": scoring,
            "framework": ["PyTorch"],
            "use_instructions": False,
        }
        return ModelMeta.create_empty(about)

    # For unit vectors these are cosines. MTEB's own would hash the model for every query.
    similarity = staticmethod(dot_score)
    similarity_pairwise = staticmethod(pairwise_dot_score)

    def encode(self, inputs: Any, task_metadata: Any = None, **_: Any) -> np.ndarray:
        """Embed a loader's batches as (rows, dim). A row with audio and text gets their mean.

        Under `clap_mlploss`, a task that compares audio with text gets rows twice as long, whose
        dot products are those of `CLAP.similarities`.
        """
        is_cross_modal = task_metadata is None or len(task_metadata.modalities) > 1
        use_mlps = self.model.config.clap_mlploss and is_cross_modal
        with inferring(self.model, gradients=False):
            return torch.cat([self._embed(batch, use_mlps).cpu() for batch in inputs]).numpy()

    def _embed(self, batch: dict[str, Any], use_mlps: bool) -> Tensor:
        model, sides = self.model, {}
        if "text" in batch:
            sides["text"] = model.embed_text(batch["text"], progress=False)
        if "audio" in batch:
            rate = model.config.front_end.sample_rate
            waveforms = [waveform_of(clip, model.config.front_end) for clip in batch["audio"]]
            sides["audio"] = model.embed_audio(waveforms, sample_rate=rate, progress=False)
        if not use_mlps:
            return F.normalize(torch.stack([*sides.values()]).sum(0))
        if len(sides) > 1:
            raise InputError("a --clap-mlploss model has no score for a row of both audio and text")
        ((side, rows),) = sides.items()
        return model.text_for_scoring(rows) if side == "text" else model.audio_for_scoring(rows)
