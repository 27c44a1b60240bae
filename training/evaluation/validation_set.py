"""One set to evaluate on: retrieval always, and zero-shot where it has labels."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.errors import AudioError, InputError
from open_clap.model import CLAP
from training.data.source import Source
from training.evaluation.embed import Embedder
from training.evaluation.retrieval import retrieval_metrics
from training.evaluation.zero_shot import class_prompts, zero_shot_metrics

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ValidationSet:
    name: str
    source: Source
    prompts: Sequence[str]
    embedder: Embedder

    def require_usable_clip(self, model: CLAP) -> None:
        """Find out now, not after hours of training, if nothing here can be decoded."""
        reader = self.embedder.reader(model, self.source)
        for index in range(len(self.source)):
            try:
                reader.read(self.source.item(index))
                return
            except AudioError as error:
                problem = error
        raise InputError(f"no clip of the validation set {self.name} is usable; {problem}")

    def score(self, model: CLAP) -> dict[str, float]:
        """Return the metrics. Unusable clips are left out and counted, never replaced."""
        audio, problems = self.embedder.clips(model, self.source)
        if problems:
            log.warning(
                "%s: left out %d clips: %s", self.name, len(problems), "; ".join(problems[:5])
            )
        counts = {
            "num_samples": len(audio),
            "num_bad": len(problems) + self.source.omissions.dropped,
        }
        clips = [self.source.annotations(index) for index in range(len(self.source))]
        captions = [clips[index].texts(self.prompts) for index in audio]
        classes = class_prompts(clips, self.prompts)
        text = self.embedder.texts(
            model, [t for some in (*captions, *classes.values()) for t in some]
        )
        # A NaN compares as false with everything, which would rank it first.
        if not audio or not self._stack([*audio.values(), *text.values()]).isfinite().all():
            log.warning("%s: no metrics, for want of finite embeddings", self.name)
            return dict(counts)

        metrics = retrieval_metrics(
            self._stack(audio.values()),
            self._stack(text[caption] for some in captions for caption in some),
            clip_of=[clip for clip, some in enumerate(captions) for _ in some],
        )
        if labelled := [index for index in audio if clips[index].labels]:
            number = {label: place for place, label in enumerate(classes)}
            means = (self._stack(text[t] for t in texts).mean(0) for texts in classes.values())
            metrics |= zero_shot_metrics(
                self._stack(audio[index] for index in labelled),
                F.normalize(self._stack(means), dim=1),
                [[number[label] for label in clips[index].labels] for index in labelled],
            )
        return {**counts, **metrics}

    def _stack(self, rows: Iterable[Tensor]) -> Tensor:
        return torch.stack(list(rows)).to(self.embedder.world.device)
