"""A classifier on top of a model's audio embeddings."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from open_clap.audio.arrays import Audio, split_audio
from open_clap.audio.recording import Recording
from open_clap.config import Activation, ProbeLoss
from open_clap.inference import Key, best_first, inferring, mean_over_clips, open_recordings
from open_clap.model import CLAP

MLP_DROPOUT = 0.1
ACTIVATIONS: dict[Activation, Any] = {
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "prelu": nn.PReLU,
    "softmax": partial(nn.Softmax, dim=1),
    "sigmoid": nn.Sigmoid,
}


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    classes: tuple[str, ...]
    mlp: bool = False
    activation: Activation | None = None
    loss: ProbeLoss = "bce"
    """What the head was trained with, which says how to read its outputs."""


class Head(nn.Module):
    centre: Tensor
    spread: Tensor

    def __init__(self, dim: int, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("spread", torch.ones(()))
        width = 2 * dim if config.mlp else dim
        hidden = [nn.Linear(dim, width), nn.ReLU(), nn.Dropout(MLP_DROPOUT)] if config.mlp else []
        self.hidden = nn.Sequential(*hidden)
        self.out = nn.Linear(width, len(config.classes))
        self.activation = ACTIVATIONS[config.activation]() if config.activation else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        """Map features (batch, dim) to outputs (batch, classes), in float32."""
        scaled = (features - self.centre) / self.spread
        return self.activation(self.out(self.hidden(scaled))).float()

    def standardise(self, features: Tensor) -> None:
        """Centre and scale the input by these (clips, dim), so that one rate suits any model."""
        self.centre.copy_(features.mean(0))
        self.spread.copy_(features.var(0, correction=0).mean().sqrt().clamp(min=1e-6))

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Turn the head's outputs into probabilities.

        Under `ce` the classes of (..., classes) share 1; else each has its own chance.
        """
        if self.config.loss == "mse" or self.config.activation in ("softmax", "sigmoid"):
            return outputs.clamp(0, 1)
        return outputs.softmax(-1) if self.config.loss == "ce" else outputs.sigmoid()


class Probe(nn.Module):
    def __init__(self, model: CLAP, head: Head) -> None:
        super().__init__()
        self.model = model
        self.head = head

    @property
    def classes(self) -> tuple[str, ...]:
        return self.head.config.classes

    def forward(
        self, audio: Tensor, lengths: Tensor, views: Tensor | None, stripes: Tensor | None = None
    ) -> Tensor:
        """The head's outputs (batch, classes), for what `CLAP.encode_clips` takes."""
        return self.head(self.model.project_clips(audio, lengths, views, stripes))

    def classify(
        self,
        audio: Audio | Iterable[Audio],
        *,
        sample_rate: float | None = None,
        batch_size: int | None = None,
        progress: bool | None = None,
    ) -> Any:
        """Give each of the probe's classes its probability. Takes what `CLAP.embed_audio` does.

        Returns:
            A dict from class to probability, best first; for several recordings, a list of them.
        """
        items, single = split_audio(audio)
        recordings = open_recordings(self.model, items, sample_rate, progress)
        results = [scores for _, scores in self.score(enumerate(recordings), batch_size)]
        return results[0] if single else results

    def score(
        self, recordings: Iterable[tuple[Key, Recording]], batch_size: int | None = None
    ) -> Iterator[tuple[Key, dict[str, float]]]:
        """Yield each recording's key and probabilities, from its clips' mean output."""
        with inferring(self, gradients=False):
            for key, outputs in mean_over_clips(self.model, self, recordings, batch_size):
                yield key, best_first(self.classes, self.head.probabilities(outputs))
