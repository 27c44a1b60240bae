"""Retrieval in both directions, with any number of captions for each clip."""

from collections.abc import Sequence

from torch import Tensor

from training.evaluation.ranking import Ranking, rank


def retrieval_metrics(audio: Tensor, text: Tensor, clip_of: Sequence[int]) -> dict[str, float]:
    """Each caption must find its clip, and each clip one of its captions.

    Args:
        audio: (clips, dim).
        text: (captions, dim).
        clip_of: the clip that each caption belongs to; every clip has at least one.
    """
    captions_of: list[list[int]] = [[] for _ in range(len(audio))]
    for caption, clip in enumerate(clip_of):
        captions_of[clip].append(caption)
    return {
        **_summarise("text_to_audio", rank(text, audio, [[clip] for clip in clip_of])),
        **_summarise("audio_to_text", rank(audio, text, captions_of)),
    }


def _summarise(direction: str, ranking: Ranking) -> dict[str, float]:
    ranks = ranking.best_rank()
    metrics = {f"R@{k}": ranking.recall(k).mean() for k in (1, 5, 10)}
    metrics["mAP@10"] = ranking.average_precision(10).mean()
    metrics["mean_rank"] = ranks.mean()
    metrics["median_rank"] = ranks.quantile(0.5).floor()
    return {f"{direction}_{name}": value.item() for name, value in metrics.items()}
