"""Zero-shot classification: a clip takes the class whose texts lie nearest."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.prompts import fill_prompts
from training.data.classes import Classes, spoken
from training.data.source import Annotations

METRICS = ("acc", "top5", "map")


def class_texts(
    classes: Classes,
    clips: Sequence[Annotations],
    prompts: Sequence[str],
    descriptions: Mapping[str, Sequence[str]],
) -> dict[str, list[str]]:
    """The texts that stand for each class: its prompts, then its descriptions.

    If no prompt is given and each class has just one caption in the data, that is its prompt.
    """
    captions: list[set[str]] = [set() for _ in classes.names]
    for clip in clips:
        for number in classes.numbers(clip.labels):
            captions[number].update(clip.captions)
    use_captions = not prompts and all(len(some) == 1 for some in captions)
    return {
        name: [
            *(own if use_captions else fill_prompts(prompts, name)),
            *descriptions.get(spoken(name), ()),
        ]
        for name, own in zip(classes.names, captions, strict=True)
    }


def class_means(texts: Tensor, counts: Sequence[int]) -> Tensor:
    """Average (texts, dim) into (classes, dim). Class after class has `counts` texts each."""
    return F.normalize(torch.stack([some.double().mean(0) for some in texts.split(list(counts))]))


def class_cosines(audio: Tensor, means: Tensor) -> Tensor:
    """Score (clips, classes). Equal embeddings are scored once, so that they tie exactly."""
    (clips, rows), (classes, columns) = (
        x.double().unique(dim=0, return_inverse=True) for x in (audio, means)
    )
    return (clips @ classes.T)[rows][:, columns]
