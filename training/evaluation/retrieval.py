"""Retrieval in both directions, with any number of captions for each clip."""

from collections.abc import Sequence

import torch
from torch import Tensor

from training.evaluation.bootstrap import Statistic, intervals, mean_over_queries
from training.evaluation.ranking import block_size, rank
from training.losses.cross_entropy import cross_entropies

DIRECTIONS = ("text_to_audio", "audio_to_text")
MEANS = ("R@1", "R@5", "R@10", "mAP@10")
LAION_KEY = "audio_to_text_mAP@10_laion"
# Ranking takes the square of a query's right answers in memory, and only the best ten count.
MOST_ANSWERS = 500
METRICS = (
    *(f"{way}_{name}" for way in DIRECTIONS for name in (*MEANS, "mean_rank", "median_rank")),
    *(LAION_KEY, "loss"),
)


class Retrieval:
    """Retrieval in both directions: each caption must find its clip, and each clip a caption."""

    def __init__(
        self,
        audio: Tensor,
        text: Tensor,
        clip_of: Sequence[int],
        scale: float,
        firsts: Sequence[int] | None = None,
    ) -> None:
        """Score every pair, a block at a time.

        Args:
            audio: (clips, dim).
            text: (captions, dim).
            clip_of: the clip that each caption belongs to; every clip has at least one.
            scale: the factor from cosines to logits.
            firsts: for each caption, the first one that it is a copy of. Copies are then one
                candidate, which is right for all their clips.
        """
        captions_of: list[list[int]] = [[] for _ in range(len(audio))]
        for caption, clip in enumerate(clip_of):
            captions_of[clip].append(caption)
        self.clip_of, self._has_copies = torch.tensor(clip_of), firsts is not None
        if firsts is None:
            own = [[clip] for clip in clip_of]
            figures = rank(text, audio, own), rank(audio, text, captions_of)
        else:
            figures = _rank_distinct(audio, text, captions_of, firsts)
        self.queries = dict(zip(DIRECTIONS, figures, strict=True))
        self._loss = _loss(scale * audio, text, self.clip_of.to(audio.device), captions_of)

    def metrics(self, resamples: int = 0) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for way, figures in self.queries.items():
            metrics |= {f"{way}_{name}": figures[name].mean().item() for name in MEANS}
            metrics[f"{way}_mean_rank"] = figures["rank"].mean().item()
            metrics[f"{way}_median_rank"] = figures["rank"].quantile(0.5).floor().item()
        by_clip = self.queries["audio_to_text"]
        metrics |= {LAION_KEY: by_clip["mAP@10_laion"].mean().item(), "loss": self._loss}
        return metrics | intervals(self.statistics(), len(by_clip["rank"]), resamples)

    def statistics(self) -> dict[str, Statistic]:
        """Give the metrics that can be computed for resampled clips, which keep their ranks."""
        return {
            f"{way}_{name}": mean_over_queries(self.queries[way][name], clip_of)
            for way, clip_of in zip(DIRECTIONS, (self.clip_of, None), strict=True)
            for name in MEANS
            # A caption's rank among many right clips would not stay as they are resampled.
            if clip_of is None or not self._has_copies
        }


def _rank_distinct(
    audio: Tensor, text: Tensor, captions_of: list[list[int]], firsts: Sequence[int]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Rank both ways with each distinct caption once. The figures are still for all captions."""
    rows, places = torch.tensor(firsts).unique(return_inverse=True)
    answers = [sorted({*places[some].tolist()}) for some in captions_of]
    distinct, clips_of = text[rows], [list[int]() for _ in rows]
    for clip, some in enumerate(answers):
        for place in some:
            clips_of[place].append(clip)
    for place, clips in enumerate(clips_of):
        if len(clips) > MOST_ANSWERS:
            best = (audio[clips] * distinct[place]).sum(1).topk(MOST_ANSWERS).indices
            clips_of[place] = [clips[at] for at in best.tolist()]
    of_text = {name: values[places] for name, values in rank(distinct, audio, clips_of).items()}
    of_audio = rank(audio, distinct, answers)
    return of_text, of_audio | {"best": rows[of_audio["best"]]}


@torch.no_grad()
def _loss(audio: Tensor, text: Tensor, clip_of: Tensor, captions_of: list[list[int]]) -> float:
    """InfoNCE with the whole set as the batch, averaged over the captions.

    A clip's j-th caption competes with every other clip's j-th, counting round where it has fewer.
    """
    size = block_size(len(audio), audio.is_cpu)

    def summed(queries: Tensor, candidates: Tensor, targets: Tensor) -> float:
        blocks = zip(queries.split(size), targets.split(size), strict=True)
        # Nothing is kept from a block, or the heap would fragment and grow.
        losses = (cross_entropies(some, candidates, right) for some, right in blocks)
        return sum(one.double().sum().item() for one in losses)

    total = summed(text, audio, clip_of)
    for slot in range(max(map(len, captions_of))):
        clips = [clip for clip, some in enumerate(captions_of) if slot < len(some)]
        rivals = text[[some[slot % len(some)] for some in captions_of]]
        total += summed(audio[clips], rivals, clip_of.new_tensor(clips))
    return total / (2 * len(text))
