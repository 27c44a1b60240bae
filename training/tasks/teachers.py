"""A run's teachers: their targets for a batch, and how close their student has come."""

import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.errors import InputError
from open_clap.inference import inferring
from open_clap.model import CLAP, Side
from open_clap.weights.checkpoint import fingerprint
from open_clap.weights.loading import load
from training.data.batch import Batch
from training.evaluation.outcome import Outcome, can_be_ranked
from training.evaluation.validation_set import ValidationSet
from training.losses.anchor import general_phrases
from training.optim.precision import Precision
from training.settings.sections import Settings

BOTH: tuple[Side, ...] = ("audio", "text")
RANKED_AT_ONCE, TIMED_TRIES = 1024, 3


class Teachers:
    """Frozen models, each with its own front end and tokenizer.

    Their mean similarities are the term `teacher`'s targets. Embeddings are the first one's.
    """

    def __init__(self, settings: Settings, precision: Precision) -> None:
        self._loss, self._precision = settings.loss, precision
        self._micro_batch_size = settings.loop.micro_batch_size
        self.models = [
            load(name, trust_code=settings.run.trust_code).requires_grad_(False)
            for name in settings.loss.teacher
        ]
        self.sides = (side,) if (side := settings.loss.student_side) else BOTH
        """Those that the run has data for."""

    def take_on(self, student: CLAP) -> None:
        """Refuse a student that cannot share the teacher's space. Then move to the device."""
        first, side = self.models[0], self._loss.student_side
        if self._loss.matched_sides and student.config.embed_dim != first.config.embed_dim:
            raise InputError(
                f"a student that is to give its teacher's embeddings needs --embed-dim "
                f"{first.config.embed_dim}, and has {student.config.embed_dim}"
            )
        if side and _side_weights(student, other_side(side)) != _side_weights(
            first, other_side(side)
        ):
            raise InputError(
                f"the starting model's {other_side(side)} side is not the teacher's, so it would "
                f"not fit the student: give that model as --pretrained-{side}, for just its tower"
            )
        for model in self.models:
            model.to(self._precision.device)

    @torch.no_grad()
    def targets(self, batch: Batch) -> tuple[dict[str, Tensor], Sequence[Tensor] | None]:
        """Run the teachers on a rank's batch.

        Returns:
            The `teacher_audio` and `teacher_text` of `Pairs`. And, if there are both, the rows
            (batch, any dim) of each side whose products are the teachers' mean cosines, with their
            mean scale (batch, 1).
        """
        with self._precision.autocast():
            found = [*map(self._embed, self.models, batch.teachers)]
            first = {f"teacher_{side}": rows for side, rows in found[0].items()}
            if self.sides != BOTH:
                return first, None
            pairs = [*zip(self.models, found, strict=True)]
            audio = torch.cat([model.audio_for_scoring(own["audio"]) for model, own in pairs], 1)
            text = torch.cat([model.text_for_scoring(own["text"]) for model, own in pairs], 1)
        scale = torch.stack([model.logit_scale_a.exp() for model in self.models]).mean(0)
        root = math.sqrt(len(self.models))
        return first, (audio / root, text / root, scale.expand(len(batch.clips), 1))

    def metric_keys(self, sets: Sequence[ValidationSet]) -> list[str]:
        """List what `add_agreement` reports for these sets."""
        names = [f"{data.name}/teacher_{side}" for data in sets for side in self._sides_in(data)]
        return [f"{name}_{metric}" for name in names for metric in ("cosine", "R@1")]

    def add_agreement(self, student: CLAP, data: ValidationSet, outcome: Outcome) -> None:
        """Compare the student's embeddings of a set with the teacher's. Called on every rank.

        `R@1` is how often the teacher's nearest embedding is that of the same clip or sentence.
        """
        teacher, storing = self.models[0], data.embedder.storing()
        for side in self._sides_in(data):
            if side == "audio":
                own = data.embedder.clips(student, data.source)
                taught = storing.clips(teacher, data.source)
                ours = own.rows[torch.isin(torch.tensor(own.clips), torch.tensor(taught.clips))]
                theirs = taught.rows[
                    torch.isin(torch.tensor(taught.clips), torch.tensor(own.clips))
                ]
                outcome.metrics = outcome.metrics or data.counts(len(own.clips), own.problems)
            else:
                by_clip = [about.texts(data.prompts) for about in data.annotations]
                originals = [text for some in by_clip for text in data.source.originals(some)]
                ours = data.embedder.texts(student, [text for some in by_clip for text in some])
                theirs = storing.texts(teacher, originals)
                outcome.metrics = outcome.metrics or data.counts(len(by_clip), [])
            if can_be_ranked(data.name, ours, theirs):
                cosine, recall = _agreement(ours, theirs)
                outcome.metrics |= {f"teacher_{side}_cosine": cosine, f"teacher_{side}_R@1": recall}

    def comparison(self, student: CLAP) -> dict[str, float]:
        """Measure the size and the speed of the student's own side, and of the teacher's.

        Both embed the same inputs: noise as long as the teacher's clips, or everyday phrases.
        """
        teacher, side = self.models[0], self._loss.student_side
        framing, count = teacher.config.front_end, 4 if teacher.device.type == "cpu" else 64
        noise = torch.randn(count, framing.clip_samples, generator=torch.Generator().manual_seed(0))
        inputs: list[Any] = [*0.1 * noise] if side == "audio" else general_phrases(teacher)[:64]
        options = {"sample_rate": framing.sample_rate} if side == "audio" else {}
        found = {}
        for name, model in (("student", student), ("teacher", teacher)):
            own = (one for key, one in model.named_parameters() if key.startswith(f"{side}_"))
            found[f"{name}/parameters"] = float(sum(one.numel() for one in own))
            with inferring(model, gradients=False):
                embed = getattr(model, f"embed_{side}")
                seconds = _fastest(lambda: embed(inputs, **options).cpu())  # noqa: B023
            found[f"{name}/per_second"] = len(inputs) / seconds
        return found

    def _sides_in(self, data: ValidationSet) -> list[Side]:
        has = {"audio": data.source.has_audio, "text": data.has_texts}
        return [side for side in self._loss.matched_sides if has[side]]

    def _embed(self, model: CLAP, batch: Batch) -> dict[Side, Tensor]:
        rows: dict[Side, list[Tensor]] = {side: [] for side in self.sides}
        for part in batch.split(self._micro_batch_size):
            assert part.ids is not None and part.mask is not None
            for side, some in rows.items():
                pooled = part.audio_pooled if side == "audio" else part.text_pooled
                if pooled is None and side == "audio":
                    pooled = model.pool_clips(part.audio, part.lengths, part.views)
                elif pooled is None:
                    pooled = model.pool_text(part.ids, part.mask)
                some.append(model.embed_pooled(side, pooled))
        return {side: torch.cat(some) for side, some in rows.items()}


def other_side(side: Side) -> Side:
    return "text" if side == "audio" else "audio"


def _side_weights(model: CLAP, side: Side) -> str:
    return fingerprint({n: x for n, x in model.state_dict().items() if n.startswith(f"{side}_")})


def _agreement(ours: Tensor, theirs: Tensor) -> tuple[float, float]:
    """Return the mean cosine of two (rows, dim) matrices' rows, and how often that is the best."""
    nearest = torch.cat([(some @ theirs.T).argmax(1) for some in ours.split(RANKED_AT_ONCE)])
    is_own = (theirs[nearest] == theirs).all(1)
    return F.cosine_similarity(ours, theirs).mean().item(), is_own.float().mean().item()


def _fastest(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(TIMED_TRIES):
        began = perf_counter()
        work()
        seconds.append(perf_counter() - began)
    return min(seconds)
