"""The loss terms that keep what the starting model knew, without any of its audio.

What they remember of that model is saved with each checkpoint.
"""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.config import fill_prompts
from open_clap.inference import inferring
from open_clap.model import CLAP
from open_clap.outputs import TowerOutputs
from training.distributed.parallel import unsharded
from training.losses.pairs import Pairs
from training.settings.installation import shipped_folder
from training.settings.methods import LossConfig

# A phrase this close to a clip's caption says the same, and so is no negative.
SAME_MEANING = 0.9
# The root mean square of HTS-AT's features for real audio.
FEATURE_SIZE = 0.4
# That of the noise around the anchor's centres. With less, old sounds stray to the new labels.
NOISE_SIZE = 0.55
SEARCH_STEPS = 40
# Random features in a step. More make the anchor less noisy, and cost nothing beside a tower.
FEW_FEATURES, MANY_FEATURES = 32, 256


class Anchor(nn.Module):
    """One minus the cosine between the tuned and the starting audio projection, on random features.

    The projection so changes for the training clips, and as little as it can for any others.
    Real features lie in few directions, which plain noise would hardly hold. So ours are drawn
    around those that the starting projection takes to phrases of everyday sounds.
    """

    reads = ("random_features",)

    def build(self, model: CLAP) -> None:
        self.start = deepcopy(model.audio_projection).requires_grad_(False)
        found = _features_for(_embed_phrases(model), self.start, model.audio_tower.dim)
        self.centres = nn.Parameter(found, requires_grad=False)

    def forward(self, pairs: Pairs, config: LossConfig) -> Tensor:
        assert pairs.random_features is not None and pairs.random_embeddings is not None
        before = F.normalize(self.start(pairs.random_features.detach()))
        return 1 - (before * pairs.random_embeddings).sum(1).mean()


class GeneralNegatives(nn.Module):
    """Each clip must pick its caption from among phrases of everyday sounds.

    Otherwise new labels are only told from each other, and lose to any old label beside them.
    """

    def build(self, model: CLAP) -> None:
        self.phrases = nn.Parameter(_embed_phrases(model), requires_grad=False)

    def forward(self, pairs: Pairs, config: LossConfig) -> Tensor:
        audio, text, scale = pairs.embeddings
        audio, text = audio[pairs.own], text[pairs.own]
        own, others = (audio * text).sum(1, keepdim=True), audio @ self.phrases.T
        others = (scale * others).masked_fill(text @ self.phrases.T > SAME_MEANING, -torch.inf)
        return -torch.cat([scale * own, others], 1).log_softmax(1)[:, 0]


def random_features(
    terms: nn.Module, count: int, dim: int, seed: int, move: Callable[[Tensor], Tensor]
) -> Tensor:
    """Draw a step's `Pairs.random_features` (count, dim): noise, around an anchor's centres if any.

    Args:
        terms: the run's loss terms, by name.
        move: takes a tensor from the host to the device.
    """
    generator = torch.Generator().manual_seed(seed)
    noise = move(torch.randn(count, dim, generator=generator))
    if not isinstance(anchor := getattr(terms, "anchor", None), Anchor):
        return noise
    centres, choices = unsharded(anchor.centres), torch.randint(2**31, [count], generator=generator)
    return centres[move(choices) % len(centres)] + NOISE_SIZE * noise


def general_phrases(model: CLAP) -> list[str]:
    """List everyday sounds, each in the model's first prompt."""
    sounds = (shipped_folder("configs") / "general-sounds.txt").read_text().splitlines()
    return [fill_prompts(model.notes.prompts, sound)[0] for sound in sounds]


def _embed_phrases(model: CLAP) -> Tensor:
    with inferring(model, gradients=False), TowerOutputs() as outputs:
        rows = outputs.embed_text(model, general_phrases(model))
    return rows.clone()


@torch.enable_grad()
def _features_for(targets: Tensor, projection: nn.Module, dim: int) -> Tensor:
    """Find features (targets, dim) that `projection` takes near `targets`, by gradient ascent."""
    projection, targets, most = deepcopy(projection).cpu(), targets.cpu(), FEATURE_SIZE * dim**0.5
    features = 0.1 * torch.randn(len(targets), dim, generator=torch.Generator().manual_seed(0))
    for _ in range(SEARCH_STEPS):
        cosines = F.cosine_similarity(projection(features.requires_grad_()), targets)
        (gradient,) = torch.autograd.grad(cosines.sum(), features)
        features = features.detach() + 1.5 * most / SEARCH_STEPS * F.normalize(gradient)
        features = features.renorm(2, 0, most)
    return features
