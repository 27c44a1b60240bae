"""Zero-shot classification: a clip takes the label whose prompts lie nearest."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from open_clap.prompts import fill_prompts
from training.data.source import Annotations
from training.evaluation.ranking import rank


def class_prompts(clips: Sequence[Annotations], prompts: Sequence[str]) -> dict[str, list[str]]:
    """The texts that stand for each label.

    If no prompt is given and each label has just one caption, that caption is its text.
    """
    captions: dict[str, set[str]] = {}
    for clip in clips:
        for label in clip.labels:
            captions.setdefault(label, set()).update(clip.captions)
    if not prompts and all(len(texts) == 1 for texts in captions.values()):
        return {label: list(captions[label]) for label in sorted(captions)}
    return {label: fill_prompts(prompts, label) for label in sorted(captions)}


def zero_shot_metrics(
    audio: Tensor, classes: Tensor, labels: Sequence[Sequence[int]]
) -> dict[str, float]:
    """Accuracy and top-5, where any true label is right, and mAP over the classes with a clip.

    Args:
        audio: (clips, dim).
        classes: (classes, dim).
        labels: each clip's classes; at least one.
    """
    from sklearn.metrics import average_precision_score

    ranking = rank(audio, classes, labels)
    truth = np.zeros((len(classes), len(audio)), dtype=bool)
    for clip, indices in enumerate(labels):
        truth[indices, clip] = True
    # As in `rank`, equal embeddings are scored once so that they tie exactly.
    distinct, places = audio.unique(dim=0, return_inverse=True)
    scores = (classes.double() @ distinct.double().T)[:, places].cpu().numpy()
    precisions = [
        average_precision_score(*pair) for pair in zip(truth, scores, strict=True) if pair[0].any()
    ]
    return {
        "zero_shot_acc": ranking.recall(1).mean().item(),
        "zero_shot_top5": ranking.recall(5).mean().item(),
        "zero_shot_map": float(np.mean(precisions)),
    }
