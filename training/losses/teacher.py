"""The loss terms whose targets come from a model: a teacher, the moving average or the start."""

from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.config import fill_prompts
from open_clap.inference import inferring
from open_clap.model import CLAP
from open_clap.outputs import TowerOutputs
from training.data.batch import Batch
from training.distributed.parallel import unsharded
from training.losses.pairs import Pairs
from training.optim.precision import Precision
from training.settings.installation import shipped_folder
from training.settings.methods import LossConfig

CONTRAST_SCALE = 20


def match_audio(pairs: Pairs, config: LossConfig, contrast: float = 0.2) -> Tensor:
    """One minus the cosine between a clip's embedding and the teacher's (Paissan et al., 2024).

    With a weight of `contrast`, the embedding must also pick out the teacher's from the batch, as
    that itself would (Yang et al., 2024). Without this, a student is slow to leave their mean.
    """
    return _match(pairs.embeddings.audio, pairs.teacher_audio, pairs, contrast)


def match_text(pairs: Pairs, config: LossConfig, contrast: float = 0.0) -> Tensor:
    """The same for each caption. Of a translation, the teacher has read the original."""
    return _match(pairs.embeddings.text, pairs.teacher_text, pairs, contrast)


def _match(own: Tensor, taught: Tensor | None, pairs: Pairs, contrast: float) -> Tensor:
    assert taught is not None

    def score(rows: slice, _: slice) -> Tensor:
        logits, targets = (CONTRAST_SCALE * one[rows] @ taught.T for one in (own, taught))
        return F.cross_entropy(logits, targets.softmax(1), reduction="none")

    distance = 1 - (own[pairs.own] * taught[pairs.own]).sum(1)
    return distance + contrast * pairs.in_tiles(score) if contrast else distance


class AveragedTower:
    """Runs a plain copy of a model's audio tower with the moving average's weights."""

    def __init__(self, model: CLAP, precision: Precision) -> None:
        """Call this before the model is compiled or sharded."""
        self._model, self._precision = model, precision
        self._tower = deepcopy(model.audio_tower).eval().to(precision.device)

    @torch.no_grad()
    def tokens(self, batch: Batch, averages: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the `ema_tokens` and `ema_mask` of `Pairs`. Called on every rank."""
        # What is frozen has no average. It is the model's own, also after a checkpoint is loaded.
        tensors = {**dict(self._model.named_buffers()), **self._frozen(averages), **averages}
        weights = {
            name.removeprefix("audio_tower."): unsharded(one)
            for name, one in tensors.items()
            if name.startswith("audio_tower.")
        }
        with self._precision.autocast():
            given = self._model.audio_input(batch.audio, batch.lengths, batch.views, None)
            output = torch.func.functional_call(self._tower, weights, (given,))
        return {"ema_tokens": output.tokens.float(), "ema_mask": output.mask}

    def _frozen(self, averages: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: one for name, one in self._model.named_parameters() if name not in averages}


# ---- The loss terms that keep what the starting model knew, without any of its audio.
# What they remember of that model is saved with each checkpoint.

# A phrase this close to a clip's caption says the same, and so is no negative.
SAME_MEANING = 0.9
# The root mean square of HTS-AT's features for real audio.
FEATURE_SIZE = 0.4
# That of the noise around the anchor's centres. With less, old sounds stray to the new labels.
NOISE_SIZE = 0.55
SEARCH_STEPS = 40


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

    def features(self, noise: Tensor, choices: Tensor) -> Tensor:
        """Put Gaussian `noise` (some, dim) around the centres that any integers (some,) choose."""
        centres = unsharded(self.centres)
        return centres[choices % len(centres)] + NOISE_SIZE * noise

    def forward(self, pairs: Pairs, config: LossConfig) -> Tensor:
        assert pairs.random_embeddings is not None
        before = F.normalize(self.start(pairs.random_features))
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
