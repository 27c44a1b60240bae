from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from training.data.source import Annotations
from training.evaluation import ranking
from training.evaluation.retrieval import retrieval_metrics
from training.evaluation.zero_shot import class_prompts, zero_shot_metrics


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=5), st.integers(1, 6))
def test_ties_score_their_mean_over_every_order(others, k):
    candidates = [(1, True), *others]
    figures = []
    for order in permutations(candidates):
        ranked = sorted(order, key=lambda candidate: -candidate[0])
        ranks = [place for place, (_, right) in enumerate(ranked, 1) if right]
        precision = sum(found / rank for found, rank in enumerate(ranks, 1) if rank <= k)
        figures.append([ranks[0], ranks[0] <= k, precision / min(len(ranks), k)])

    answers = [index for index, (_, right) in enumerate(candidates) if right]
    scores = torch.tensor([[float(score)] for score, _ in candidates])
    # The second query has more answers, so the first is padded.
    result = ranking.rank(torch.ones(2, 1), scores, [answers, range(len(candidates))])
    ours = [result.best_rank()[0], result.recall(k)[0], result.average_precision(k)[0]]
    np.testing.assert_allclose(ours, np.mean(figures, axis=0), atol=1e-12)


def test_retrieval_worked_by_hand():
    # With these clips, a caption's embedding is its three scores.
    text = torch.tensor([[9.0, 1, 2], [3, 8, 4], [5, 7, 1], [6, 5, 3]])
    metrics = retrieval_metrics(torch.eye(3), text, clip_of=[0, 0, 1, 2])
    # Captions find their clip at ranks 1, 3, 1, 3; clips their captions at (1, 4), 2 and 2.
    assert metrics == pytest.approx(
        {
            **{"text_to_audio_R@1": 1 / 2, "text_to_audio_R@5": 1, "text_to_audio_R@10": 1},
            **{"text_to_audio_mean_rank": 2, "text_to_audio_median_rank": 2},
            "text_to_audio_mAP@10": (1 + 1 / 3 + 1 + 1 / 3) / 4,
            **{"audio_to_text_R@1": 1 / 3, "audio_to_text_R@5": 1, "audio_to_text_R@10": 1},
            **{"audio_to_text_mean_rank": 5 / 3, "audio_to_text_median_rank": 2},
            "audio_to_text_mAP@10": ((1 + 2 / 4) / 2 + 1 / 2 + 1 / 2) / 3,
        }
    )


def test_a_collapsed_model_scores_at_chance():
    same = torch.randn(37).expand(101, -1)
    metrics = retrieval_metrics(same, same, range(101))
    assert metrics["text_to_audio_R@10"] == metrics["audio_to_text_R@10"] == pytest.approx(10 / 101)
    assert metrics["text_to_audio_mean_rank"] == 51
    metrics = zero_shot_metrics(same[:100], same[:20], [[clip % 20] for clip in range(100)])
    assert list(metrics.values()) == pytest.approx([1 / 20, 5 / 20, 1 / 20])


def test_the_block_size_changes_nothing(monkeypatch):
    arguments = torch.randn(30, 8), torch.randn(70, 8), [caption % 30 for caption in range(70)]
    whole = retrieval_metrics(*arguments)
    monkeypatch.setattr(ranking, "COMPARISONS_PER_BLOCK", 500)
    assert retrieval_metrics(*arguments) == whole


def test_zero_shot_worked_by_hand():
    audio = torch.tensor([[3.0, 1, 0], [4, 2, 0], [1, 5, 0]])
    # The third class has no clip, so it has no precision either.
    assert zero_shot_metrics(audio, torch.eye(3), [[0], [1], [0, 1]]) == pytest.approx(
        {
            "zero_shot_acc": 2 / 3,
            "zero_shot_top5": 1,
            "zero_shot_map": ((1 / 2 + 2 / 3) / 2 + 1) / 2,
        }
    )


def test_a_labels_only_caption_is_its_prompt_unless_one_is_given():
    clips = [Annotations(["it barks"], ["dog"]), Annotations(["it pours"], ["heavy_rain"])] * 2
    assert class_prompts(clips, ()) == {"dog": ["it barks"], "heavy_rain": ["it pours"]}
    assert class_prompts(clips, ["a {}"]) == {"dog": ["a dog"], "heavy_rain": ["a heavy rain"]}
    varied = [*clips, Annotations(["it growls"], ["dog"])]
    assert class_prompts(varied, ())["heavy_rain"] == ["This is a sound of heavy rain."]
