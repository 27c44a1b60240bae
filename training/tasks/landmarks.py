"""Measure how far fine-tuning has moved the embeddings of inputs that it does not train on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
import torch

from open_clap.inference import inferring
from open_clap.model import CLAP
from training.data.sources.synthetic import Synthetic
from training.losses.anchor import general_phrases
from training.settings.methods import TuningConfig

FILE_NAME = "start_embeddings.npz"
NUM_FEATURES = 256


@dataclass(frozen=True)
class Landmarks:
    """A model's embeddings of fixed inputs. A run from scratch has none."""

    embeddings: dict[str, np.ndarray] = field(default_factory=dict)
    """(inputs, dim), by a description of the inputs."""

    @classmethod
    def of(cls, model: CLAP, tuning: TuningConfig) -> Self:
        """Embed the inputs. A frozen audio tower is not run: random features stand for it."""
        found = {}
        with inferring(model, gradients=False):
            if tuning.freeze_audio:
                generator = torch.Generator().manual_seed(0)
                features = torch.randn(NUM_FEATURES, model.audio_tower.dim, generator=generator)
                features = features.to(model.device)
                found["random audio features"] = model.embed_pooled("audio", features)
            else:
                sounds = Synthetic("", "test")
                clips: Any = [sounds.item(at).audio for at in range(0, len(sounds), 41)]
                waveforms = [clip.waveform for clip in clips]
                found["test tones"] = model.embed_audio(waveforms, sample_rate=clips[0].rate)
            if not tuning.freeze_text_side:
                found["everyday phrases"] = model.embed_text(general_phrases(model)[::10])
        return cls({name: rows.cpu().numpy() for name, rows in found.items()})

    @classmethod
    def read(cls, checkpoints: Sequence[Path]) -> Self:
        """Read them from the last of the checkpoints in which they are sound."""
        for checkpoint in reversed(checkpoints):
            with suppress(EOFError, OSError, ValueError, BadZipFile):
                return cls(dict(np.load(checkpoint / FILE_NAME)))
        return cls()

    def write(self, folder: Path) -> None:
        if self.embeddings:
            np.savez(folder / FILE_NAME, **self.embeddings)  # type: ignore[arg-type]

    def describe_move(self, model: CLAP, tuning: TuningConfig) -> str:
        """Say how near to these a model's embeddings are, or nothing if there are none."""
        if not self.embeddings:
            return ""
        now = self.of(model, tuning).embeddings
        cosines = {name: (now[name] * self.embeddings[name]).sum(1).mean() for name in now}
        listed = ", ".join(f"{cosine:.3f} for {name}" for name, cosine in cosines.items())
        return f"their cosine with the start is {listed}"
