import copy
import math

import pytest
import torch

from tests.support.models import tiny_model
from training.optim.optimizers import Optimizers, module_groups, parameter_groups
from training.settings.optim import OptimConfig


def test_only_weights_decay():
    model, config = tiny_model(amodel="HTSAT-nano"), OptimConfig(wd=0.3)
    named = dict(model.named_parameters())
    groups = parameter_groups(named, config, model)
    decay = {id(p): group["weight_decay"] for group in groups for p in group["params"]}
    for name, parameter in named.items():
        is_weight = name.endswith(".weight") and "norm" not in name
        assert decay[id(parameter)] == (0.3 if is_weight else 0), name


@pytest.mark.parametrize("kind", ["adamw", "adam", "sgd"])
@pytest.mark.parametrize("clip", [None, 0.5, 1e6])
def test_split_optimizers_match_plain_pytorch_across_skipped_steps(kind, clip):
    model = tiny_model()
    twin = copy.deepcopy(model)
    config = OptimConfig(
        **{"optimizer": kind, "grad_clip_norm": clip, "split_opt": True, "warmup": 10},
        max_warmup_share=None,
        **{"lr": 0.1, "lr_pretrained": 0.03, "wd_new": 0.4, "wd_pretrained": 0.1},
        **{"beta1_new": 0.7, "beta2_pretrained": 0.8, "eps_new": 1e-3, "momentum_pretrained": 0.5},
    )
    optimizers = Optimizers(model, module_groups(model, config), total_steps=20)
    assert set(optimizers) == {"pretrained", "new"}

    text = {"peak": 0.03, "weight_decay": 0.1, "betas": (0.9, 0.8), "momentum": 0.5}
    rest = {"peak": 0.1, "weight_decay": 0.4, "betas": (0.7, 0.999), "eps": 1e-3, "momentum": 0.9}
    groups = []
    for name, parameter in twin.named_parameters():
        groups.append({"params": [parameter], **(text if "text_tower" in name else rest)})
        groups[-1]["weight_decay"] *= parameter.ndim > 1 and kind != "adam"
    reference = (torch.optim.SGD if kind == "sgd" else torch.optim.AdamW)(groups, foreach=False)

    for step, skip in enumerate([True, False, False, True, False]):
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            theirs.grad = torch.randn_like(theirs)
            ours.grad = theirs.grad * (torch.nan if skip else 1)
        norm = torch.stack([*optimizers.grad_norms().values()]).norm()
        excess = clip and (norm / clip).clamp(min=1)
        for optimizer in optimizers.scheduled(step, excess, torch.tensor(skip)):
            optimizer.step()
        if not skip:
            expected = torch.nn.utils.clip_grad_norm_(twin.parameters(), clip or math.inf)
            torch.testing.assert_close(norm, expected)
            for group in reference.param_groups:
                group["lr"] = group["peak"] * (step + 1) / 10
            reference.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
