"""Each loss against its formula, written pair by pair."""

import math

import pytest
import torch
from torch.nn import functional as F

from open_clap import InputError
from training.losses import cross_entropy
from training.losses.contrastive import infonce
from training.losses.pairs import Embeddings, Pairs
from training.losses.registry import create_terms
from training.settings.flags import parse_settings

N = range(6)
CLIPS, CAPTIONS = [0, 1, 2, 3, 0, 5], [7, 8, 8, 9, 6, 8]
PARTNERS, WEIGHTS = [2, 0, 5, 0, 3, 1], [0.9, 0.2, 0.5, 0.999, 0.7, 0.3]


class Case:
    def __init__(self, flags):
        self.settings = parse_settings(flags.split())
        self.config, self.mixup = self.settings.loss, self.settings.augment.mixup
        self.a, self.t, self.teacher_a, self.teacher_t = F.normalize(torch.randn(4, 6, 5), dim=2)
        self.mlp_a, self.mlp_t = torch.randn(2, 6, 5) / 2
        self.s_a, self.s_t, self.bias = torch.tensor([[4.0], [3.0], [-2.0]])
        names = ("a", "t", "mlp_a", "mlp_t", "s_a", "s_t", "bias")
        self.inputs = [getattr(self, name).clone().requires_grad_() for name in names]
        vars(self).update(zip(names, self.inputs, strict=True))

    def ours(self, loss=None):
        """As two ranks would, with three rows each."""
        given = {"bias": self.bias.expand(3, 1)}
        if self.settings.model.clap_mlploss:
            given["transformed"] = Embeddings(self.mlp_a, self.mlp_t, self.s_t.expand(3, 1))
        if self.config.teacher:
            given["teacher"] = Embeddings(self.teacher_a, self.teacher_t, torch.full((3, 1), 9.0))
        if self.mixup:
            given |= {"partners": torch.tensor(PARTNERS), "weights": torch.tensor(WEIGHTS)}
        if self.config.multi_positive:
            given["identities"] = torch.tensor([CLIPS, CAPTIONS]).T
        embeddings = Embeddings(self.a, self.t, self.s_a.expand(3, 1))
        terms = create_terms(self.config.terms(self.settings.model.clap_mlploss))
        shares = (Pairs(embeddings=embeddings, rows=N[at : at + 3], **given) for at in (0, 3))
        loss = loss or (lambda *given: sum(one.weight * one(*given) for one in terms))
        return torch.cat([loss(pairs, self.config) for pairs in shares]).mean()

    def target(self, i, j):
        if not self.mixup:
            return float(i == j)
        return WEIGHTS[i] * (j == i) + (1 - WEIGHTS[i]) * (j == PARTNERS[i])

    def is_negative(self, i, j):
        heard = [i, PARTNERS[i]] if self.mixup else [i]
        alike = any(CLIPS[k] == CLIPS[j] or CAPTIONS[k] == CAPTIONS[j] for k in heard)
        return j not in heard and not (self.config.multi_positive and alike)

    def counts(self, logit, pairs):
        """How often each pair of one row or column counts: the negatives by their hardness."""
        beta = self.config.hard_negatives
        hard = {p: math.exp(beta * logit(*p).item()) for p in pairs if self.is_negative(*p)}
        counts = {p: len(hard) * value / sum(hard.values()) for p, value in hard.items()}
        return counts | {p: 1 for p in pairs if self.target(*p)}

    def softmax_term(self, logit, of_text, side):
        config, values = self.config, []
        for k in N:
            pairs = [(other, k) if of_text else (k, other) for other in N]
            total = sum(count * logit(*p).exp() for p, count in self.counts(logit, pairs).items())
            value = sum(-self.target(*p) * (logit(*p).exp() / total).log() for p in pairs)
            if config.teacher:
                cosines = (self.teacher_a[i] @ self.teacher_t[j] for i, j in pairs)
                soft = [math.exp(9 * cosine / config.teacher_temperature) for cosine in cosines]
                own = [logit(*p).exp() for p in pairs]
                taught = sum(
                    -s / sum(soft) * (o / sum(own)).log() for s, o in zip(soft, own, strict=True)
                )
                value = (1 - config.teacher_weight) * value + config.teacher_weight * taught
            values.append(value)
        similarity = [sum(side[k] @ side[other] for other in N).item() for k in N]
        w = [math.exp(one / (config.kappa * 6)) if config.kappa else 1 for one in similarity]
        return sum(w[k] * values[k] for k in N) / sum(w)

    def formula(self):
        def logits(scale, a, t, bias=0):
            return lambda i, j: (scale * (a[i] @ t[j]) + bias)[0]

        if self.config.loss == "siglip":
            logit, total = logits(self.s_a, self.a, self.t, self.bias), 0
            for i in N:
                for p, count in self.counts(logit, [(i, j) for j in N]).items():
                    y, chance = self.target(*p), logit(*p).sigmoid()
                    total = total - count * (y * chance.log() + (1 - y) * (1 - chance).log())
            return total / 6
        plain = logits(self.s_a, self.a, self.t)
        terms = [(plain, False, self.t), (plain, True, self.a)]
        if self.settings.model.clap_mlploss:
            first, second = (
                logits(self.s_a, self.a, self.mlp_t),
                logits(self.s_t, self.mlp_a, self.t),
            )
            terms = [(first, False, self.a), (first, True, self.a)]
            terms += [(second, False, self.t), (second, True, self.t)]
        return sum(self.softmax_term(*term) for term in terms) / len(terms)


EVERYTHING = "--mixup --multi-positive --hard-negatives 0.4"


@pytest.mark.parametrize("logits_per_tile", [12, 1000])
@pytest.mark.parametrize(
    "flags",
    [
        *("", "--clap-mlploss", "--kappa 0.3", "--clap-mlploss --kappa 0.3", "--multi-positive"),
        *("--hard-negatives 0.4", "--mixup", "--teacher x --teacher-weight 0.3"),
        *("--loss siglip", "--loss siglip --multi-positive", f"--loss siglip {EVERYTHING}"),
        f"{EVERYTHING} --clap-mlploss --kappa 2 --teacher x --teacher-temperature 2",
    ],
)
def test_a_loss_and_its_gradients_follow_the_formula(flags, logits_per_tile, monkeypatch):
    monkeypatch.setattr(cross_entropy, "LOGITS_PER_TILE", logits_per_tile)
    case = Case(flags)
    found, expected = (
        [loss, *torch.autograd.grad(loss, case.inputs, materialize_grads=True)]
        for loss in (case.ours(), case.formula())
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


def test_a_batch_with_no_negatives_has_no_loss():
    rows, config = F.normalize(torch.randn(3, 4)).requires_grad_(), Case(EVERYTHING).config
    embeddings = Embeddings(rows, rows.roll(1, 0), torch.full((3, 1), 5.0))
    pairs = Pairs(embeddings=embeddings, rows=range(3), identities=torch.zeros(3, 2))
    (loss := infonce(pairs, config).sum()).backward()
    assert loss.abs() < 1e-6 and rows.grad.abs().max() < 1e-6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss siglip --kappa 1", "--kappa is for a softmax"),
        ("--loss siglip --teacher x", "--teacher is for a softmax"),
        ("--loss siglip --clap-mlploss", "one scale and one bias"),
        ("--siglip-bias -5", "needs --loss siglip"),
        ("--teacher-weight 0.2", "needs --teacher"),
        ("--teacher x --teacher-weight 1 --hard-negatives 1", "no effect with --teacher-weight 1"),
        ("--loss triplet", "infonce, siglip, .* or file.py:name"),
        ("--noise-chance 1", "needs --noise-snr-db"),
        ("--freeze-text --freeze-text-after 2", "adds nothing"),
        ("--lora-alpha 2", "needs --lora-rank"),
        ("--schedule step", "step needs one"),
        ("--decay-factor 0.5", "is for --schedule step"),
        ("--on-non-finite stop --precision amp", "by overflowing"),
        ("--early-stop-min-delta 1", "needs --early-stop-patience"),
    ],
)
def test_combinations_with_no_meaning_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        parse_settings(flags.split())
