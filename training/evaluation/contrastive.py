"""Score a CLAP model on sets: by retrieval, zero-shot where they have labels, and by detection."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from open_clap.config import ModelConfig
from open_clap.model import CLAP
from open_clap.outputs import project_distinct
from training.evaluation import classification, event_metrics, retrieval
from training.evaluation.detection import detect_in_set
from training.evaluation.embed import Embedded, tie_equal_clips
from training.evaluation.outcome import Outcome, Retrieved, can_be_ranked
from training.evaluation.retrieval import Retrieval
from training.evaluation.validation_set import ValidationSet

PROTOCOLS = ("retrieval", "zero_shot")
SAMPLE_CLIPS = 40


class EmbeddedSet(NamedTuple):
    audio: Tensor
    """(clips, dim)."""
    text: Tensor
    """(captions, dim), clip after clip."""
    counts: list[int]
    """How many captions each clip has."""
    class_texts: list[str] | None = None
    """The captions, if they stand for classes and so are right for every clip that has them."""


def protocols_for(config: ModelConfig) -> tuple[str, ...]:
    """List the ways to score a model by default. Sliding windows are too slow for that."""
    return (*PROTOCOLS, "detection") if config.frame_head else PROTOCOLS


def score_sets(
    model: CLAP, sets: Sequence[ValidationSet], protocols: Sequence[str] = PROTOCOLS
) -> dict[str, Outcome]:
    """Score a model on each set. Called on every rank.

    If these are all of several sets, retrieval also pools them.
    """
    outcomes = _score_clips(model, sets, protocols) if {*protocols} & {*PROTOCOLS} else {}
    for data in sets:
        if "detection" in protocols and _can_detect(data):
            found = detect_in_set(model, data)
            outcome = outcomes.setdefault(data.name, found)
            outcome.metrics, outcome.detected = found.metrics | outcome.metrics, found.detected
    return outcomes


def _can_detect(data: ValidationSet) -> bool:
    return data.source.has_events and bool(data.class_texts)


def _score_clips(
    model: CLAP, sets: Sequence[ValidationSet], protocols: Sequence[str]
) -> dict[str, Outcome]:
    audio = tie_equal_clips([data.embedder.clips(model, data.source) for data in sets])
    outcomes = {
        data.name: Outcome(data.counts(len(one.clips), one.problems))
        for data, one in zip(sets, audio, strict=True)
    }
    if "retrieval" in protocols:
        _retrieve(model, sets, audio, outcomes)
    for data, embedded in zip(sets, audio, strict=True):
        if "zero_shot" in protocols and data.class_texts:
            _classify(model, data, embedded, outcomes[data.name])
    return outcomes


def metric_keys(sets: Sequence[ValidationSet], detects: bool = False) -> list[str]:
    """List what `score_sets` reports, besides counts and intervals."""
    names = [data.name for data in sets] + [pooled_name(sets)] * (len(sets) > 1)
    keys = [f"{name}/{metric}" for name in names for metric in retrieval.METRICS]
    timed = (data.name for data in sets if detects and _can_detect(data))
    keys += [f"{name}/{metric}" for name in timed for metric in event_metrics.METRICS]
    labelled = (data.name for data in sets if data.class_texts)
    return keys + [
        f"{name}/zero_shot_{one}" for name in labelled for one in classification.ZERO_SHOT_METRICS
    ]


def pooled_name(sets: Sequence[ValidationSet]) -> str:
    name = "all"
    while any(data.name == name for data in sets):
        name += "-sets"
    return name


def _retrieve(
    model: CLAP, sets: Sequence[ValidationSet], audio: list[Embedded], outcomes: dict[str, Outcome]
) -> None:
    by_set = [
        [data.annotations[clip].texts(data.prompts) for clip in embedded.clips]
        for data, embedded in zip(sets, audio, strict=True)
    ]
    captions = [[text for some in clips for text in some] for clips in by_set]
    # All at once, so that a caption which two sets share ties exactly when they are pooled.
    texts = sets[0].embedder.texts(model, [text for some in captions for text in some])
    scored, stoppable = [], sets[0].embedder.world.unless_stopped
    for number, text in enumerate(texts.split([*map(len, captions)])):
        data, embedded = sets[number], audio[number]
        if can_be_ranked(data.name, embedded.rows, text):
            shared = captions[number] if data.is_by_class else None
            scored.append(EmbeddedSet(embedded.rows, text, [*map(len, by_set[number])], shared))
            found, outcome = stoppable(partial(_retrieval, model, scored[-1:])), outcomes[data.name]
            sample = _sample(model, scored[-1], captions[number])
            outcome.retrieved = Retrieved(embedded.clips, captions[number], found, sample)
            metrics = stoppable(partial(found.metrics, data.resamples))
            outcome.metrics |= {"num_captions": len(text), **metrics}
            if cut := model.tokenizer.count_cut(captions[number]):
                outcome.metrics["num_captions_cut"] = cut
            distinct = text[[*{one: row for row, one in enumerate(captions[number])}.values()]]
            if shared:
                outcome.metrics["num_distinct_captions"] = len(distinct)
            outcome.metrics |= _likeness(embedded.rows, "audio") | _likeness(distinct, "text")
    if len(scored) == sets[0].sets_in_all > 1:
        counts: dict[str, float] = {}
        for name, value in (pair for one in outcomes.values() for pair in one.metrics.items()):
            if name.startswith("num_"):
                counts[name] = counts.get(name, 0) + value
        metrics = stoppable(lambda: _retrieval(model, scored).metrics(sets[0].resamples))
        outcomes[pooled_name(sets)] = Outcome(counts | metrics)


def _retrieval(model: CLAP, sets: Sequence[EmbeddedSet]) -> Retrieval:
    audio, text = _for_scoring(
        model, torch.cat([one.audio for one in sets]), torch.cat([one.text for one in sets])
    )
    counts = (count for one in sets for count in one.counts)
    clip_of = [clip for clip, count in enumerate(counts) for _ in range(count)]
    firsts, first = None, dict[str, int]()
    if any(one.class_texts for one in sets):
        texts = (text for one in sets for text in one.class_texts or [""] * len(one.text))
        firsts = [first.setdefault(text, at) if text else at for at, text in enumerate(texts)]
    return Retrieval(audio, text, clip_of, _scale(model), firsts)


def _classify(model: CLAP, data: ValidationSet, embedded: Embedded, outcome: Outcome) -> None:
    texts = list(data.class_texts.values())
    rows = data.embedder.texts(model, [text for some in texts for text in some])
    if not can_be_ranked(data.name, embedded.rows, rows):
        return
    means = classification.class_means(rows, [*map(len, texts)])
    cosines = classification.class_cosines(
        *(x.cpu() for x in _for_scoring(model, embedded.rows, means))
    )
    probabilities = (_scale(model) * cosines).softmax(1)
    if found := outcome.add_classes(data, embedded.clips, data.classes, cosines, probabilities):
        metrics = data.embedder.world.unless_stopped(
            partial(found.metrics, classification.ZERO_SHOT_METRICS, data.resamples)
        )
        outcome.metrics |= {f"zero_shot_{name}": value for name, value in metrics.items()}


def _sample(model: CLAP, pairs: EmbeddedSet, captions: list[str]) -> Tensor:
    """Return the similarities of clips spread over the set, with like captions side by side."""
    firsts = [0, *accumulate(pairs.counts)]
    spread = range(0, len(pairs.audio), math.ceil(len(pairs.audio) / SAMPLE_CLIPS))
    clips = sorted(spread, key=lambda clip: captions[firsts[clip]])
    audio, text = _for_scoring(model, pairs.audio[clips], pairs.text[[firsts[n] for n in clips]])
    return (audio.double() @ text.double().T).float().cpu()


def _likeness(rows: Tensor, side: str) -> dict[str, float]:
    """The mean cosine between two of the rows, which is 1 for a collapsed model."""
    if (count := len(rows)) < 2:
        return {}
    total = rows.double().sum(0).square().sum().item()
    return {f"{side}_likeness": (total - count) / (count * (count - 1))}


def _for_scoring(model: CLAP, audio: Tensor, text: Tensor) -> list[Tensor]:
    """Prepare both sides for dot products, on the model's device. Equal rows stay exactly equal."""
    sides = [audio, text]
    if model.config.clap_mlploss:
        for side, function in enumerate([model.audio_for_scoring, model.text_for_scoring]):
            sides[side] = project_distinct(function, sides[side].float(), model.device)
    return [side.to(model.device) for side in sides]


def _scale(model: CLAP) -> float:
    return model.logit_scale_a.detach().exp().item()
