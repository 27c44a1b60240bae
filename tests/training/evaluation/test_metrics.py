import math
from itertools import permutations
from statistics import fmean, median

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, average_precision_score, confusion_matrix

from training.evaluation import bootstrap, ranking
from training.evaluation.classification import Classification, class_cosines, class_means
from training.evaluation.retrieval import Retrieval

thorough = settings(derandomize=True, deadline=None, max_examples=80)


def by_definition(ranks):
    """A query's figures, from the ranks of its right answers in the order of the data."""
    in_ten = [rank for rank in ranks if rank <= 10]
    return {
        "rank": min(ranks),
        **{f"R@{k}": min(ranks) <= k for k in (1, 5, 10)},
        "mAP@10": sum(j / r for j, r in enumerate(sorted(in_ten), 1)) / min(len(ranks), 10),
        "mAP@10_laion": sum(j / r for j, r in enumerate(in_ten, 1)) / len(ranks),
    }


@thorough
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=4), st.integers(0, 10))
def test_ties_score_their_mean_over_every_order(others, leaders):
    candidates = [*others, (1, True)]
    answers = [index for index, (_, right) in enumerate(candidates) if right]
    figures = []
    for order in permutations(range(len(candidates))):
        ranked = sorted(order, key=lambda index: -candidates[index][0])
        figures.append(by_definition([leaders + 1 + ranked.index(one) for one in answers]))

    scores = torch.tensor([[float(score)] for score, _ in candidates + [(9, False)] * leaders])
    ours = ranking.rank(torch.ones(2, 1), scores, [answers, range(len(scores))])
    for name in figures[0]:
        assert ours[name][0].item() == pytest.approx(fmean(one[name] for one in figures)), name


@thorough
@given(st.lists(st.integers(1, 12), min_size=1, max_size=14), st.integers(0, 99))
def test_retrieval_equals_sorting_every_query(counts, seed):
    random = np.random.RandomState(seed)
    clip_of = random.permutation(np.repeat(range(len(counts)), counts)).tolist()
    audio = random.randn(len(counts), 6)
    text = audio[clip_of] + 2 * random.randn(len(clip_of), 6)
    scores = text @ audio.T
    captions_of = [[n for n, c in enumerate(clip_of) if c == clip] for clip in range(len(counts))]

    expected = {}
    for way, rows, answers in [
        ("text_to_audio", scores, [[clip] for clip in clip_of]),
        ("audio_to_text", scores.T, captions_of),
    ]:
        orders = (np.argsort(-row).tolist() for row in rows)
        pairs = zip(orders, answers, strict=True)
        figures = [by_definition([order.index(a) + 1 for a in right]) for order, right in pairs]
        expected |= {f"{way}_{name}": fmean(one[name] for one in figures) for name in figures[0]}
        expected[f"{way}_mean_rank"] = expected.pop(f"{way}_rank")
        expected[f"{way}_median_rank"] = math.floor(median(one["rank"] for one in figures))
    del expected["text_to_audio_mAP@10_laion"]
    losses = []
    for caption, clip in enumerate(clip_of):
        slot = captions_of[clip].index(caption)
        rivals = [some[slot % len(some)] for some in captions_of]
        for logits in (3 * scores[caption], 3 * scores[rivals, clip]):
            losses.append(np.logaddexp.reduce(logits) - logits[clip])
    ours = Retrieval(torch.tensor(audio), torch.tensor(text), clip_of, scale=3).metrics()
    assert ours == pytest.approx(expected | {"loss": fmean(losses)})


def test_retrieval_worked_by_hand():
    # With these clips, a caption's embedding is its three scores.
    text = torch.tensor([[3.0, 8, 4], [9, 1, 2], [5, 7, 1], [6, 5, 3]])
    metrics = Retrieval(torch.eye(3), text, clip_of=[0, 0, 1, 2], scale=0).metrics()
    # Captions find their clip at ranks 3, 1, 1, 3; clips their captions at (4, 1), 2 and 2.
    assert metrics == pytest.approx(
        {
            **{"text_to_audio_R@1": 1 / 2, "text_to_audio_R@5": 1, "text_to_audio_R@10": 1},
            **{"text_to_audio_mean_rank": 2, "text_to_audio_median_rank": 2},
            "text_to_audio_mAP@10": (1 + 1 / 3 + 1 + 1 / 3) / 4,
            **{"audio_to_text_R@1": 1 / 3, "audio_to_text_R@5": 1, "audio_to_text_R@10": 1},
            **{"audio_to_text_mean_rank": 5 / 3, "audio_to_text_median_rank": 2},
            "audio_to_text_mAP@10": ((1 + 2 / 4) / 2 + 1 / 2 + 1 / 2) / 3,
            "audio_to_text_mAP@10_laion": ((1 / 4 + 2 / 1) / 2 + 1 / 2 + 1 / 2) / 3,
            "loss": math.log(3),
        }
    )


def test_a_perfect_top_five_scores_1_and_in_laions_way_1_37():
    orders = torch.tensor(list(permutations(range(1, 6))), dtype=torch.float32)
    text = (torch.eye(120)[:, None] * orders[..., None]).flatten(0, 1)
    metrics = Retrieval(torch.eye(120), text, [n // 5 for n in range(600)], 1).metrics()
    assert metrics["audio_to_text_mAP@10"] == pytest.approx(1)
    assert metrics["audio_to_text_mAP@10_laion"] == pytest.approx(1.37)


def test_a_collapsed_model_scores_at_chance():
    same = torch.randn(37).expand(101, -1)
    metrics = Retrieval(same, same, range(101), 1).metrics()
    assert metrics["text_to_audio_R@10"] == metrics["audio_to_text_R@10"] == pytest.approx(10 / 101)
    assert metrics["text_to_audio_mean_rank"] == 51
    cosines = class_cosines(same[:100], class_means(same[:40], [2] * 20))
    found = Classification(cosines, torch.eye(20).repeat(5, 1).bool())
    assert found.metrics(["acc", "top5", "map", "mauc"]) == pytest.approx(
        {"acc": 1 / 20, "top5": 5 / 20, "map": 1 / 20, "mauc": 1 / 2}
    )


def test_the_block_size_changes_nothing(monkeypatch):
    arguments = torch.randn(30, 8), torch.randn(70, 8), [caption % 30 for caption in range(70)], 1
    whole = Retrieval(*arguments).metrics()
    monkeypatch.setattr(ranking, "SCORES_PER_BLOCK", 500)
    assert Retrieval(*arguments).metrics() == whole


def test_classification_worked_by_hand():
    scores = torch.tensor([[3.0, 1, 0, -1], [4, 2, 0, -1], [1, 5, 0, -1]])
    truth = torch.tensor([[1, 0, 0, 1], [0, 1, 0, 1], [1, 1, 0, 1]]).bool()
    # No clip has the third class, so it has neither figure. All have the fourth, so it has no ROC.
    assert Classification(scores, truth).metrics(["acc", "top5", "map", "mauc"]) == pytest.approx(
        {"acc": 2 / 3, "top5": 1, "map": ((1 / 2 + 2 / 3) / 2 + 1 + 1) / 3, "mauc": (0 + 1) / 2}
    )
    assert Classification(scores[:1], truth[:1]).metrics(["mauc"]) == {}


@thorough
@given(st.integers(2, 12), st.integers(2, 7), st.integers(0, 99))
def test_classification_equals_counting_pairs(clips, classes, seed):
    random = np.random.RandomState(seed)
    scores, truth = random.randint(4, size=(clips, classes)), random.rand(clips, classes) < 0.2
    truth[range(clips), random.randint(classes, size=clips)] = True
    precisions, areas = [], []
    for own, right in zip(scores.T, truth.T, strict=True):
        if right.any():
            precisions.append(fmean(right[own >= score].mean() for score in own[right]))
        if right.any() and not right.all():
            areas.append(fmean((a > b) + (a == b) / 2 for a in own[right] for b in own[~right]))
    firsts = (right[own == own.max()].mean() for own, right in zip(scores, truth, strict=True))
    expected = {"acc": fmean(firsts), "map": fmean(precisions)}
    expected |= {"mauc": fmean(areas)} if areas else {}
    found = Classification(torch.tensor(scores).double(), torch.tensor(truth))
    assert found.metrics(["acc", "map", "mauc"]) == pytest.approx(expected)


def test_with_one_label_and_no_ties_accuracy_and_confusion_are_scikit_learns():
    scores, labels = torch.randn(200, 6), torch.randint(6, (200,))
    found = Classification(scores, torch.eye(6)[labels].bool())
    assert found.metrics(["acc"])["acc"] == pytest.approx(accuracy_score(labels, scores.argmax(1)))
    assert found.confusion().tolist() == confusion_matrix(labels, scores.argmax(1)).tolist()


def test_a_class_is_the_normalised_mean_of_its_texts():
    texts = torch.tensor([[1.0, 0], [0, 1], [1, 0]])
    cosines = class_cosines(torch.eye(2), class_means(texts, [2, 1]))
    assert cosines.flatten().tolist() == pytest.approx([0.5**0.5, 1, 0.5**0.5, 0])


def test_an_interval_of_accuracy_is_the_binomial_one():
    scores = torch.eye(2)[(torch.arange(400) < 100).long()]
    metrics = Classification(scores, torch.eye(2)[[0] * 400].bool()).metrics(["acc"], 4000)
    half = 1.96 * math.sqrt(0.75 * 0.25 / 400)
    expected = {"acc": 0.75, "acc_low": 0.75 - half, "acc_high": 0.75 + half}
    assert metrics == pytest.approx(expected, abs=0.004)


def test_a_clips_captions_are_drawn_together():
    audio, text = torch.randn(50, 4), torch.randn(50, 4)
    once = Retrieval(audio, text, range(50), 1).metrics(200)
    copied = Retrieval(audio, text.repeat(5, 1), [*range(50)] * 5, 1).metrics(200)
    for key in ("text_to_audio_R@10_low", "text_to_audio_R@10_high"):
        assert copied[key] == pytest.approx(once[key]) != once["text_to_audio_R@10"]


def test_resampled_map_is_that_of_the_repeated_rows():
    scores, truth = torch.randint(5, (12, 4)).double(), torch.rand(12, 4) < 0.2
    counts = torch.randint(3, (12, 20))
    expected = []
    for drawn in counts.T:
        columns = (x.repeat_interleave(drawn, 0).T for x in (truth, scores))
        pairs = zip(*columns, strict=True)
        expected.append(fmean(average_precision_score(*pair) for pair in pairs if pair[0].any()))
    ours = bootstrap.mean_average_precision(scores, truth)(counts.double())
    assert ours.tolist() == pytest.approx(expected)


def test_the_confusion_of_very_many_classes_is_pooled():
    true, first = torch.tensor([0, 4, 4999, 2500]), torch.tensor([1, 5, 4999, 0])
    one_hot = torch.nn.functional.one_hot
    found = Classification(one_hot(first, 5000).float(), one_hot(true, 5000).bool())
    expected = confusion_matrix(true // 5, first // 5, labels=range(1000))
    assert np.array_equal(found.confusion(), expected)
