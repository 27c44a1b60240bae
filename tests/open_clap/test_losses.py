import math

import pytest
import torch
from torch.nn import functional as F

from training.losses import cross_entropy
from training.losses.cross_entropy import one_way


def info_nce(audio, text, scale, rows=None):
    rows = rows or range(len(audio))
    return (one_way(audio, text, scale, rows) + one_way(text, audio, scale, rows)) / 2


@pytest.fixture
def pairs():
    return F.normalize(torch.randn(2, 6, 5), dim=2)


def test_matches_the_formula(pairs):
    audio, text = pairs
    weight = [[math.exp(7 * float(a @ t)) for t in text] for a in audio]
    terms = [-math.log(weight[i][i] / sum(weight[i])) for i in range(6)]
    terms += [-math.log(weight[i][i] / sum(row[i] for row in weight)) for i in range(6)]
    assert info_nce(audio, text, torch.tensor([7.0])).mean().item() == pytest.approx(
        sum(terms) / 12
    )


def test_shares_of_the_rows_average_to_the_whole(pairs):
    scale = torch.tensor([7.0])
    shares = [info_nce(*pairs, scale, range(start, start + 2)) for start in (0, 2, 4)]
    assert len({share.mean().item() for share in shares}) == 3
    torch.testing.assert_close(torch.cat(shares), info_nce(*pairs, scale))


def test_tiles_give_the_same_gradient_and_keep_no_logits(monkeypatch):
    pairs, scale = torch.randn(2, 300, 4, requires_grad=True), torch.ones(1, requires_grad=True)
    results, largest = [], []
    for tile in (cross_entropy.LOGITS_PER_TILE, 7 * 300):
        monkeypatch.setattr(cross_entropy, "LOGITS_PER_TILE", tile)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, kept=kept: kept.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            terms = info_nce(*pairs, scale, range(100, 300))
        results.append(
            [terms, *torch.autograd.grad(terms @ torch.linspace(0, 0.01, 200), [pairs, scale])]
        )
        largest.append(max(kept))
    torch.testing.assert_close(*results)
    assert largest == [200 * 300, 300 * 4]


@pytest.mark.parametrize("tile", [12, 36])
def test_autocast_does_not_round_the_logits(pairs, monkeypatch, tile):
    monkeypatch.setattr(cross_entropy, "LOGITS_PER_TILE", tile)
    with torch.autocast("cpu", torch.bfloat16):
        loss = info_nce(*pairs, torch.tensor([100.0]))
    assert torch.equal(loss, info_nce(*pairs, torch.tensor([100.0])))
